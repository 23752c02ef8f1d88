// The operators that clang calls with a hint. Cold blocks go to a heap of their own, and the rest
// to malloc. Compile this file without LTO, which would drop them before the first call appears.
#include <cstdlib>
#include <new>

#include "cold_heap.h"

using std::align_val_t, std::nothrow_t;

// 1 is cold, 128 not cold, 222 ambiguous and 254 hot.
enum class __hot_cold_t : unsigned char {};

namespace {

constexpr int NO_HINT = -1, NOT_COLD = 128;
constexpr align_val_t USUAL{__STDCPP_DEFAULT_NEW_ALIGNMENT__};

// This is initialized before any constructor can allocate.
constinit ColdHeap cold_heap;
thread_local int last_hint = NO_HINT;

void *from_malloc(size_t size, align_val_t alignment) {
    for (;;) {
        void *block;
        if (posix_memalign(&block, size_t(std::max(alignment, USUAL)), size ? size : 1) == 0) return block;
        std::new_handler make_room = std::get_new_handler();
        if (!make_room) throw std::bad_alloc();
        make_room();
    }
}

void *hinted(size_t size, align_val_t alignment, __hot_cold_t hint) {
    last_hint = int(hint);
    void *block = int(hint) < NOT_COLD ? cold_heap.allocate(size, size_t(alignment)) : nullptr;
    return block ? block : from_malloc(size, alignment);
}

void *hinted_or_null(size_t size, align_val_t alignment, __hot_cold_t hint) noexcept {
    try {
        return hinted(size, alignment, hint);
    } catch (const std::bad_alloc &) {
        return nullptr;
    }
}

void *unhinted(size_t size, align_val_t alignment) {
    last_hint = NO_HINT;
    return from_malloc(size, alignment);
}

void release(void *block) noexcept {
    if (!cold_heap.release(block)) free(block);
}

}  // namespace

// The hint of this thread's latest allocation, or -1. Only the demonstration needs it.
int latest_hint() { return last_hint; }

void *operator new(size_t size, __hot_cold_t hint) { return hinted(size, USUAL, hint); }
void *operator new[](size_t size, __hot_cold_t hint) { return hinted(size, USUAL, hint); }
void *operator new(size_t size, align_val_t to, __hot_cold_t hint) { return hinted(size, to, hint); }
void *operator new[](size_t size, align_val_t to, __hot_cold_t hint) { return hinted(size, to, hint); }

void *operator new(size_t size, const nothrow_t &, __hot_cold_t hint) noexcept {
    return hinted_or_null(size, USUAL, hint);
}
void *operator new[](size_t size, const nothrow_t &, __hot_cold_t hint) noexcept {
    return hinted_or_null(size, USUAL, hint);
}
void *operator new(size_t size, align_val_t to, const nothrow_t &, __hot_cold_t hint) noexcept {
    return hinted_or_null(size, to, hint);
}
void *operator new[](size_t size, align_val_t to, const nothrow_t &, __hot_cold_t hint) noexcept {
    return hinted_or_null(size, to, hint);
}

// The standard library's other forms, for arrays and without exceptions, call these.
void *operator new(size_t size) { return unhinted(size, USUAL); }
void *operator new(size_t size, align_val_t to) { return unhinted(size, to); }
void operator delete(void *block) noexcept { release(block); }
void operator delete(void *block, size_t) noexcept { release(block); }
void operator delete(void *block, align_val_t) noexcept { release(block); }
void operator delete(void *block, size_t, align_val_t) noexcept { release(block); }
