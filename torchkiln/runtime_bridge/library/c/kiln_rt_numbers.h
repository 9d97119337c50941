/* The arithmetic of the generated code, which holds each number as its bits in a uint64_t. Nothing here is undefined
 * for any operand, because the compiler may have moved a computation ahead of the check that guards it. */
#include <math.h>

static inline int64_t as_signed(uint64_t a, int width) { return (int64_t)(a << (64 - width)) >> (64 - width); }
static inline bool is_below(uint64_t a, uint64_t b) { return a < b; }
static inline uint64_t divui(uint64_t a, uint64_t b) { return b ? a / b : 0; }
static inline uint64_t remui(uint64_t a, uint64_t b) { return b ? a % b : 0; }
static inline uint64_t divsi(int64_t a, int64_t b) { return b == -1 ? -(uint64_t)a : b ? (uint64_t)(a / b) : 0; }
static inline uint64_t remsi(int64_t a, int64_t b) { return b && b != -1 ? (uint64_t)(a % b) : 0; }
static inline uint64_t floordivsi(int64_t a, int64_t b) { return divsi(a, b) - (remsi(a, b) && (a < 0) != (b < 0)); }
static inline uint64_t ceildivsi(int64_t a, int64_t b) { return divsi(a, b) + (remsi(a, b) && (a < 0) == (b < 0)); }
static inline uint64_t ceildivui(uint64_t a, uint64_t b) { return divui(a, b) + (remui(a, b) != 0); }
static inline uint64_t fptosi(double a) { return fabs(a) < 0x1p63 ? (uint64_t)(int64_t)a : (uint64_t)1 << 63; }
static inline uint64_t fptoui(double a) { return a > -1 && a < 0x1p64 ? (uint64_t)a : 0; }
/* `volatile` keeps the C compiler from fusing a product and a sum, which rounds differently. */
static inline double as_f64(uint64_t a) { volatile union { uint64_t bits; double f; } u = {a}; return u.f; }
static inline float as_f32(uint64_t a) { volatile union { uint32_t bits; float f; } u = {(uint32_t)a}; return u.f; }
static inline uint64_t of_f64(double a) { volatile union { double f; uint64_t bits; } u = {a}; return u.bits; }
static inline uint64_t of_f32(float a) { volatile union { float f; uint32_t bits; } u = {a}; return u.bits; }
