// A product is walked in slabs. While one is multiplied, the next is fetched from memory a few lines at a
// time, so that neither the arithmetic nor the memory waits for the other.
#pragma once

#include "microkernels/shared/weight_reader.h"

namespace moespec {
namespace {

constexpr int kPanelColumns = kTileVectors * kLanes;

// Products of many rows decode this many steps of a panel of columns at a time: at most 32 KiB.
constexpr int kChunkSteps = kLanes == 16 ? 128 : 256;

// One core reads memory about 1.4 times as fast from four places in turn as from one.
constexpr int kStreams = 4;

// Prefetching may run past the end of the weights, where a pointer may not.
MOESPEC_INLINE uintptr_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

MOESPEC_INLINE void prefetch_near(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}
MOESPEC_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// Weights that are read once would push the rest of a model's step out of the outer caches. A hint prevents
// that at no cost on AMD's processors. On Intel's it also gives up the second cache's prefetcher.
MOESPEC_INLINE bool may_bypass_caches() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// A place in each stream. They are evenly spaced, so that few registers hold them all.
struct Places {
  uintptr_t first;
  uintptr_t gap;

  MOESPEC_INLINE const uint8_t* operator[](int stream) const {
    return reinterpret_cast<const uint8_t*>(first + static_cast<uintptr_t>(stream) * gap);
  }
  MOESPEC_INLINE Places operator+(int64_t bytes) const {
    return {first + static_cast<uintptr_t>(bytes), gap};
  }
  MOESPEC_INLINE void advance(int64_t bytes) { first = afresh(first + static_cast<uintptr_t>(bytes)); }
  template <int kCount = kStreams>
  MOESPEC_INLINE void fetch(bool bypasses_caches = false) const {
    if (bypasses_caches) {
      MOESPEC_UNROLL
      for (int stream = 0; stream < kCount; ++stream) __builtin_prefetch((*this)[stream], 0, 0);
    } else {
      MOESPEC_UNROLL
      for (int stream = 0; stream < kCount; ++stream) __builtin_prefetch((*this)[stream]);
    }
  }
};

// Another core may have written the rows. The kernels would wait for one line of them after another.
inline void fetch_rows(const Product& product, int64_t bytes) {
  for (int64_t r = 0; r < product.row_count; ++r) {
    for (int64_t at = 0; at < bytes; at += kLineBytes) prefetch(address_of(product.rows[r] + at));
  }
}

// Some words of some columns, counted from the product's first.
struct Slab {
  const Product* product = nullptr;  // Null after the last slab.
  int64_t column = 0, word = 0;
  int64_t full_columns = 0, full_words = 0, total_words = 0;
  int64_t bits, chunk_words;  // of a weight, and of a chunk

  Slab(const Product* of, int64_t weight_bits, int64_t words_in_chunk)
      : product(of), bits(weight_bits), chunk_words(words_in_chunk) {
    if (!product) return;
    constexpr int64_t kPackedBytes = 64 << 10;
    const Matrix& weights = product->weights;
    full_words = total_words = divide_up(weights.depth * bits, 32);
    if (!weights.transposed) {
      full_columns = product->columns;
      full_words = chunk_words;
    } else {
      full_columns = round_up(divide_up(kPackedBytes, weights.stride), kStreams * kLanes);
      if (kPanelColumns * weights.stride > 2 * kPackedBytes) {
        full_words = round_up(2 * kPackedBytes / (4 * kPanelColumns), chunk_words);
      }
    }
  }

  int64_t columns() const { return smaller(full_columns, product->columns - column); }
  int64_t words() const { return smaller(full_words, total_words - word); }

  Slab following(const Product* next_product) const {
    Slab slab = *this;
    slab.word += full_words;
    if (slab.word < total_words) return slab;
    slab.word = 0;
    slab.column += full_columns;
    return slab.column < product->columns ? slab : Slab(next_product, bits, chunk_words);
  }
};

// What one call of Lookahead::fetch does: so many visits to the streams, each so many bytes further on.
struct Pace {
  int64_t visits;
  uintptr_t bytes;
};

// Walks the cache lines of a slab, which is one run of bytes or several at a stride, as kStreams equal parts
// in turn.
class Lookahead {
 public:
  // Fetches nothing new. An address that is not mapped would walk the page tables at each visit.
  Lookahead() : at_(address_of(this)) {}

  Lookahead(const uint8_t* start, int64_t bytes)
      : at_(address_of(start)),
        run_(static_cast<uintptr_t>(divide_up(bytes, kStreams))),
        gap_(run_),
        runs_(1) {
    end_ = at_ + run_;
  }

  // Also fetches the slab's scales, all at once.
  explicit Lookahead(const Slab& slab) : Lookahead() {
    if (!slab.product) return;
    const Matrix& weights = slab.product->weights;
    const int64_t column = slab.product->column + slab.column;
    int64_t start, run = 0;
    if (weights.transposed) {
      start = column * weights.stride + 4 * slab.word;
      run = smaller(4 * slab.words(), weights.stride - 4 * slab.word);
      runs_ = slab.columns();
    } else {
      const int64_t row = slab.word * 32 / slab.bits;
      start = row * weights.stride + column * slab.bits / 8;
      run = slab.columns() * slab.bits / 8;
      runs_ = smaller(slab.words() * 32 / slab.bits, weights.depth - row);
    }
    if (run == weights.stride) {
      gap_ = run_ = static_cast<uintptr_t>(divide_up(run * runs_, kStreams));
      runs_ = 1;
    } else {
      run_ = static_cast<uintptr_t>(run);
      runs_ = divide_up(runs_, kStreams);
      gap_ = static_cast<uintptr_t>(runs_ * weights.stride);
    }
    stride_ = static_cast<uintptr_t>(weights.stride);
    at_ = address_of(weights.data + start) & -kLineBytes;
    if (at_ != address_of(weights.data + start) || stride_ % kLineBytes) run_ += kLineBytes;
    end_ = at_ + run_;
    if (slab.product->scales && slab.word == 0) {
      const uintptr_t first = address_of(slab.product->scales + slab.column * weights.blocks);
      const uintptr_t end = first + static_cast<uintptr_t>(slab.columns() * weights.blocks) * sizeof(float);
      for (uintptr_t line = first & -kLineBytes; line < end; line += kLineBytes) prefetch(line);
    }
  }

  // Spreads a share of the slab over so many calls of `fetch`.
  Pace pace(int64_t calls, double share) const {
    const auto bytes =
        static_cast<int64_t>(share * static_cast<double>(runs_ * run_) / static_cast<double>(calls)) + 1;
    const int64_t visits = divide_up(bytes, kLineBytes);
    return {visits, static_cast<uintptr_t>(divide_up(bytes, visits))};
  }

  // Asking for a line again is cheaper than deciding whether to, so a visit may advance by part of one.
  MOESPEC_INLINE void fetch(Pace pace) {
    do {
      MOESPEC_UNROLL
      for (uintptr_t stream = 0; stream < kStreams; ++stream) prefetch(at_ + stream * gap_);
      at_ += pace.bytes;
      if (__builtin_expect(at_ >= end_, 0)) next_run(pace);
    } while (--pace.visits > 0);
  }

 private:
  MOESPEC_INLINE void next_run(Pace pace) {
    if (runs_ > 1) {
      --runs_;
      end_ += stride_;
      at_ = end_ - run_;
    } else {
      at_ -= pace.bytes;
    }
  }

  uintptr_t at_ = 0, end_ = 0;  // in the first part
  uintptr_t run_ = 0, stride_ = 0, gap_ = 0;
  int64_t runs_ = 0;
};

// Calls visit(slab, ahead), where `ahead` covers the slab after it. `fetched` says that the first slab was
// fetched while the previous product ran.
template <class Visit>
MOESPEC_INLINE void for_each_slab(const Product& product, int64_t bits, int64_t chunk_words, bool fetched,
                                  const Product* next, const Visit& visit) {
  Slab slab(&product, bits, chunk_words);
  if (!fetched) {
    Lookahead own(slab);
    own.fetch(own.pace(1, 1));
  }
  while (slab.product == &product) {
    const Slab following = slab.following(next);
    Lookahead ahead(following);
    visit(slab, ahead);
    slab = following;
  }
}

}  // namespace
}  // namespace moespec
