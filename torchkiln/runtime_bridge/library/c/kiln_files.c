/* Reading the weights file, and tensors from safetensors files. */
#include "kiln_rt.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* The weights' header: a signature of 16 bytes, 32 that stand for the model, and the checksum of all that follows. */
enum { SIGNATURE_END = 16, IDENTITY_END = 48, HEADER_SIZE = 64, CHUNK = 256 << 10, LANES = 4 };

const char *kiln_rt_map(const char *path, Mapping *file, const char *const *messages) {
  enum { MISSING, DENIED, UNREADABLE, IRREGULAR, EMPTY }; /* the order of FILE_MESSAGES */
  int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return messages[errno == ENOENT ? MISSING : errno == EACCES ? DENIED : UNREADABLE];
  struct stat status;
  const char *error = NULL;
  void *data = MAP_FAILED;
  if (fstat(descriptor, &status) || !S_ISREG(status.st_mode)) error = messages[IRREGULAR];
  else if (!status.st_size) error = messages[EMPTY];
  else if ((data = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0)) == MAP_FAILED)
    error = errno == ENOMEM ? OUT_OF_MEMORY : messages[UNREADABLE];
  else *file = (Mapping){data, (size_t)status.st_size};
  close(descriptor);
  return error;
}

void kiln_rt_unmap(Mapping *file) {
  if (file->data) munmap(file->data, file->size);
}

/* Fletcher's two sums over each chunk, in lanes so that it runs at the speed of memory. The chunks' sums are mixed with
 * their places and added, which the threads may do in any order. */
typedef struct { const char *data; size_t size; atomic_size_t next; _Atomic uint64_t total; } Checksum;

static uint64_t mixed(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9E3779B97F4A7C15u;
  return hash ^ hash >> 32;
}

static void sum_chunks(void *argument, int thread) {
  Checksum *checksum = argument;
  for (size_t start; (start = atomic_fetch_add(&checksum->next, CHUNK)) < checksum->size;) {
    size_t size = checksum->size - start < CHUNK ? checksum->size - start : CHUNK;
    const uint32_t *words = (const uint32_t *)(checksum->data + start), *end = words + size / sizeof *words;
    uint64_t sums[LANES] = {0}, sums_of_sums[LANES] = {0}, hash = start;
    for (; words < end; words += LANES)
      for (int lane = 0; lane < LANES; lane++) sums_of_sums[lane] += sums[lane] += words[lane];
    for (int lane = 0; lane < LANES; lane++) hash = mixed(mixed(hash, sums[lane]), sums_of_sums[lane]);
    atomic_fetch_add(&checksum->total, hash);
  }
  (void)thread;
}

static char *aligned(kiln_t *model, char *data, size_t size) {
  if ((uintptr_t)data % ALIGNMENT == 0) return data;
  Block *copy = kiln_rt_new_block(size, false);
  if (!copy) return NULL;
  copy->next = model->copies, model->copies = copy;
  return memcpy(data_of(copy), data, size);
}

static const char *use_external_weights(kiln_t *model, const kiln_options_t *options) {
  const Description *about = &kiln_rt_description;
  if (!about->external_count) return "this model has no external weights; export it with external_weights=True";
  TensorFile tensors = {0};
  const char *path = options->external_weights;
  const char *error = kiln_rt_map(path, &model->files[1], FILE_MESSAGES("external weights file"));
  if (!error) error = kiln_rt_parse_tensors(&model->files[1], &tensors);
  tensors.verifies &= !options->skip_checksums;
  char *found = NULL; /* A tied weight may be there under any of its names. */
  for (const ExternalWeight *name = about->external; !error && name < about->external + about->external_count; name++) {
    char *data = NULL;
    error = kiln_rt_find_tensor(&tensors, &name->entry, &data);
    if (error == name->entry.missing && (found || !name->is_last_name)) error = NULL;
    if (data && found && memcmp(data, found, name->entry.size)) error = "tied weights differ in the file";
    if (data) found = data;
    if (error || !name->is_last_name) continue;
    if (!(model->pieces[name->piece] = aligned(model, found, name->entry.size))) error = OUT_OF_MEMORY;
    found = NULL;
  }
  free(tensors.header);
  return error;
}

const char *kiln_rt_open_weights(kiln_t *model, const kiln_options_t *options) {
  const Description *about = &kiln_rt_description;
  const char *error = NULL;
  if (options->path) error = kiln_rt_map(options->path, &model->files[0], FILE_MESSAGES("weights file"));
  if (error) return error;
  char *data = options->path ? model->files[0].data : (char *)options->weights;
  size_t size = options->path ? model->files[0].size : options->weights_size;
  if (memcmp(data, about->weights_header, size < SIGNATURE_END ? size : SIGNATURE_END))
    return "the file is not the weights file of a torchkiln library";
  if (size >= IDENTITY_END && memcmp(data, about->weights_header, IDENTITY_END))
    return "the weights file belongs to another model, or to another export of this one";
  if (size != about->weights_size)
    return size < about->weights_size ? "the weights file is cut short" : "the weights file is too long";
  if (!(data = aligned(model, data, size))) return OUT_OF_MEMORY;
  if (!options->skip_checksums) {
    Checksum checksum = {.data = data + HEADER_SIZE, .size = size - HEADER_SIZE};
    if (model->threads > 1 && checksum.size > CHUNK)
      model->parallel_for(model->context, model->threads, sum_chunks, &checksum);
    else sum_chunks(&checksum, 0);
    uint64_t expected[2] = {atomic_load(&checksum.total), size};
    if (memcmp(expected, data + IDENTITY_END, sizeof expected)) return "the weights file is damaged: wrong checksum";
  }
  for (size_t at = 0; at < about->piece_count; at++) model->pieces[at] = data + about->piece_offsets[at];
  return options->external_weights ? use_external_weights(model, options) : NULL;
}

/* The JSON header is not parsed. Without the spaces after commas and colons, a tensor's name, dtype and shape are a
 * text that is known in advance, and its offsets follow that. */
const char *kiln_rt_parse_tensors(const Mapping *file, TensorFile *tensors) {
  uint64_t length = 0;
  if (file->size > sizeof length) memcpy(&length, file->data, sizeof length);
  if (!length || file->data[sizeof length] != '{') return "the file is not a safetensors file";
  if (length > file->size - sizeof length) return "the safetensors file is cut short";
  char *text = file->data + sizeof length, *to = tensors->header = calloc(1, length + 1);
  if (!to) return OUT_OF_MEMORY;
  for (size_t at = 0; at < length; at++)
    if (text[at] != ' ' || (to[-1] != ',' && to[-1] != ':')) *to++ = text[at];
  tensors->data = text + length, tensors->size = file->size - sizeof length - length;
  tensors->verifies = strstr(tensors->header, "\"torchkiln.checksums\":") != NULL;
  kiln_rt_prepare_crc(tensors);
  return NULL;
}

const char *kiln_rt_find_tensor(const TensorFile *tensors, const Entry *entry, char **data) {
  char *at = strstr(tensors->header, entry->description);
  if (!at) return entry->missing;
  uint64_t start = strtoull(at + strlen(entry->description), &at, 10);
  uint64_t end = *at == ',' ? strtoull(at + 1, NULL, 10) : 0;
  if (end > tensors->size) return "the safetensors file is cut short";
  if (start > end || end - start != entry->size) return "the safetensors file is damaged: wrong offsets";
  *data = tensors->data + start;
  if (!tensors->verifies) return NULL;
  at = strstr(tensors->header, entry->checksum_key);
  bool matches = at && strtoull(at + strlen(entry->checksum_key), NULL, 10) == kiln_rt_crc(tensors, entry, *data);
  return matches ? NULL : "the safetensors file is damaged: wrong checksum";
}

/* zlib's CRC-32, eight bytes at a time. Row k of the table is for a byte that k others follow. */
void kiln_rt_prepare_crc(TensorFile *tensors) {
  for (uint32_t byte = 0; byte < 256; byte++)
    for (uint32_t bit = 0, crc = byte; bit < 64; bit++)
      tensors->crc_table[bit / 8][byte] = crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320u : 0);
}

uint32_t kiln_rt_crc(const TensorFile *tensors, const Entry *entry, const char *data) {
  const uint32_t(*table)[256] = tensors->crc_table;
  uint32_t crc = ~entry->checksum_seed;
  size_t left = entry->size;
  for (uint64_t word; left >= 8; left -= 8, data += 8) {
    memcpy(&word, data, 8);
    word ^= crc, crc = 0;
    for (int row = 8; row--; word >>= 8) crc ^= table[row][word & 255];
  }
  while (left--) crc = crc >> 8 ^ table[0][(crc ^ (uint8_t)*data++) & 255];
  return ~crc;
}
