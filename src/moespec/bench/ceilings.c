/* What one core can do at best, with the widest instructions that it has. Compiled for the processor at hand.
 * Each arithmetic function runs `rounds` rounds of independent steps and returns its number of operations,
 * a multiplication and an addition counting as two. */
#include <stdint.h>
#include <string.h>

#if defined(__AVX512BW__)
#define BYTES 64
#define REGISTER "v"
#elif defined(__AVX2__) && defined(__FMA__)
#define BYTES 32
#define REGISTER "x"
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
#define BYTES 16
#define REGISTER "w"
#else
#error "no ceilings are written for this processor"
#endif

typedef int32_t Vector __attribute__((vector_size(BYTES)));

#if defined(__aarch64__)
enum { SUMS = 24 };
#else
enum { SUMS = BYTES == 64 ? 24 : 12 };
#endif

/* In `step`, %0 is a sum, %1 and %2 are spare, and %3 and %4 are the factors. */
#define PEAK(name, products_per_lane, step)                                                        \
  double name(int64_t rounds) {                                                                    \
    Vector sums[SUMS] = {{0}}, spare[2], a = {0}, b = {0};                                         \
    a += 0x3c003c00, b += 0x3c013c01; /* Small and normal in every type. */                        \
    for (int64_t round = 0; round < rounds; ++round) {                                             \
      _Pragma("GCC unroll 24") for (int i = 0; i < SUMS; ++i) {                                    \
        __asm__ volatile(step                                                                      \
                         : "+" REGISTER(sums[i]), "=&" REGISTER(spare[0]), "=&" REGISTER(spare[1]) \
                         : REGISTER(a), REGISTER(b));                                              \
      }                                                                                            \
    }                                                                                              \
    return 2.0 * (products_per_lane) * (BYTES / 4) * SUMS * (double)rounds;                        \
  }

#if defined(__aarch64__)
PEAK(peak_float32, 1, "fmla %0.4s, %3.4s, %4.4s")
PEAK(peak_int8, 4, "sdot %0.4s, %3.16b, %4.16b")
PEAK(peak_int4, 4, "sdot %0.4s, %3.16b, %4.16b")
#else
PEAK(peak_float32, 1, "vfmadd231ps %4, %3, %0")
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#if defined(__AVX512VNNI__)
#define DOT "vpdpbusd %4, %3, %0"
#else
#define DOT "%{vex%} vpdpbusd %4, %3, %0"
#endif
PEAK(peak_int8, 4, DOT)
PEAK(peak_int4, 4, DOT)
#else
/* Pairs of byte products fit 16 bits only if one factor has fewer than 8. Otherwise the best is
 * Winograd's inner product, in which additions stand in for every second multiplication. */
PEAK(peak_int8, 4, "vpaddw %4, %3, %1\n vpaddw %3, %4, %2\n vpmaddwd %2, %1, %1\n vpaddd %1, %0, %0")
PEAK(peak_int4, 4, "vpmaddubsw %4, %3, %1\n vpaddw %1, %0, %0")
#endif
#endif

#if defined(__AVX512BF16__)
PEAK(peak_bfloat16, 2, "vdpbf16ps %4, %3, %0")
#else
double peak_bfloat16(int64_t rounds) { return peak_float32(rounds); }
#endif

/* Reads nearly all of `data` as several interleaved streams, and returns how many bytes that was. */
double read_memory(const char* data, int64_t bytes, int streams) {
  const int64_t length = (bytes / streams & -4096) - 5 * 64; /* Starts that differ within a page. */
  Vector sum = {0}, line;
  for (int64_t at = 0; at < length; at += 64) {
    for (int stream = 0; stream < streams; ++stream) {
      memcpy(&line, data + stream * length + at, sizeof line);
      sum ^= line;
    }
  }
  __asm__ volatile("" : : REGISTER(sum));
  return (double)length * streams;
}
