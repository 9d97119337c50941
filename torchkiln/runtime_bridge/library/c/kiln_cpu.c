/* What the CPU can do, as words of bits, and the floating-point mode in which kernels run. That is the mode of IREE's
 * workers: rounding to nearest, no traps, and denormals flushed to zero where the CPU can. */
#include "kiln_rt.h"

#if defined(__x86_64__)
static uint64_t feature_word(int word) {
  static const uint32_t places[][3] = {{1, 0, 2}, {7, 0, 1}, {7, 0, 2}, {7, 0, 3}, {7, 1, 0}, {0x80000001, 0, 2}};
  uint32_t found[4] = {0};
#define CPUID(leaf, subleaf) \
  __asm__ volatile("cpuid" : "=a"(found[0]), "=b"(found[1]), "=c"(found[2]), "=d"(found[3]) : "a"(leaf), "c"(subleaf))
  if (word == 6) { /* the registers that the system saves, if it says */
    if (feature_word(0) >> 27 & 1) __asm__ volatile("xgetbv" : "=a"(found[0]), "=d"(found[3]) : "c"(0));
    return found[0];
  }
  const uint32_t *place = places[word]; /* a leaf, a subleaf and a register */
  CPUID(place[0] & 0x80000000, 0);
  if (found[0] < place[0]) return 0;
  CPUID(place[0], place[1]);
  return found[place[2]];
}
#define KERNEL_MODE 0x9FC0
#define GET_MODE(mode) __asm__ volatile("stmxcsr %0" : "+m"(mode))
#define SET_MODE(mode) __asm__ volatile("ldmxcsr %0" : : "m"(mode))
#else
#include <sys/auxv.h>
static uint64_t feature_word(int word) { return getauxval(word ? AT_HWCAP2 : AT_HWCAP); }
#endif

#if defined(__aarch64__)
#define KERNEL_MODE 0x1080000
#define GET_MODE(mode) __asm__ volatile("mrs %0, fpcr" : "=r"(mode))
#define SET_MODE(mode) __asm__ volatile("msr fpcr, %0" : : "r"(mode))
#elif defined(__riscv)
#define KERNEL_MODE 0
#define GET_MODE(mode) __asm__ volatile("frcsr %0" : "=r"(mode))
#define SET_MODE(mode) __asm__ volatile("fscsr %0" : : "r"(mode))
#endif

const char *kiln_rt_missing_feature(const Feature *features) {
  uint64_t word = 0; /* They are sorted by word, as asking for one is slow in a virtual machine. */
  for (const Feature *feature = features; feature->message; feature++) {
    if (feature == features || feature->word != feature[-1].word) word = feature_word(feature->word);
    if (!(word >> feature->bit & 1)) return feature->message;
  }
  return NULL;
}

uint64_t kiln_rt_enter_kernel_mode(void) {
  uint64_t before = 0, mode = KERNEL_MODE;
  GET_MODE(before);
  SET_MODE(mode);
  return before;
}

void kiln_rt_restore_mode(uint64_t mode) { SET_MODE(mode); }
