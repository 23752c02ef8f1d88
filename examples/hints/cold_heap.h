// A heap that keeps small blocks on separate pages. Each size class has its own region, so a
// block's address gives its size.
#pragma once
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <new>

class ColdHeap {
public:
    // Returns null for a block that fills whole pages anyway, or when there is no room.
    void *allocate(size_t size, size_t alignment) {
        if (size > LARGEST || alignment > LARGEST) return nullptr;
        // Regions start on a page, so blocks whose size is a multiple of the alignment are aligned.
        size_t step = std::max(alignment, STEP);
        size = (std::max(size, step) + step - 1) / step * step;
        size_t index = size / STEP - 1;
        Region &region = regions[index];

        std::lock_guard<std::mutex> guard(lock);
        if (FreeBlock *block = region.free) {
            region.free = block->next;
            return block;
        }
        if (region.used + size > REGION_BYTES || !reserve()) return nullptr;
        region.used += size;
        return start + index * REGION_BYTES + region.used - size;
    }

    // Returns false for a block that is not from this heap.
    bool release(void *block) {
        char *first = start;
        uintptr_t offset = reinterpret_cast<uintptr_t>(block) - reinterpret_cast<uintptr_t>(first);
        if (!first || offset >= REGIONS * REGION_BYTES) return false;
        Region &region = regions[offset / REGION_BYTES];

        std::lock_guard<std::mutex> guard(lock);
        region.free = new (block) FreeBlock{region.free};
        return true;
    }

private:
    static constexpr size_t STEP = 16, LARGEST = 4096, REGIONS = LARGEST / STEP, REGION_BYTES = size_t{256} << 20;

    struct FreeBlock {
        FreeBlock *next;
    };

    struct Region {
        size_t used = 0;
        FreeBlock *free = nullptr;
    };

    // Address space only: a page costs memory once it is touched.
    bool reserve() {
        if (start) return true;
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        void *memory = mmap(nullptr, REGIONS * REGION_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
        if (memory == MAP_FAILED) return false;
        start = static_cast<char *>(memory);
        return true;
    }

    std::mutex lock;
    std::atomic<char *> start = nullptr;
    Region regions[REGIONS];
};
