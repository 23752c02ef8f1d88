// Usage: app SECONDS. Models a server whose sessions are busy and whose archive is never read.
// Both come alternately from one `new`, so an allocator without hints mixes them on every page.
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <set>
#include <vector>

// Only the rebuilt program has `hinted_new.cc`.
[[gnu::weak]] int latest_hint();

constexpr size_t SESSIONS = 16384, ENTRIES_PER_SESSION = 3, WORDS = 64;

struct Block {
    [[gnu::noinline]] Block() : words(new uint64_t[WORDS]()) {}
    std::unique_ptr<uint64_t[]> words;
};

struct Context {
    const char *name;
    std::vector<Block> blocks = {};
    std::set<int> hints = {};

    void keep(Block block) {
        hints.insert(latest_hint ? latest_hint() : -1);
        blocks.push_back(std::move(block));
    }

    void print_hints() const {
        printf("hint %s", name);
        for (int hint : hints) hint < 0 ? printf(" none") : printf(" %d", hint);
        printf("\n");
    }
};

// The busy phase touches every byte of these blocks, and of no others.
static size_t count_pages(const std::vector<Block> &blocks) {
    uintptr_t page_size = sysconf(_SC_PAGESIZE);
    std::set<uintptr_t> pages;
    for (const Block &block : blocks) {
        pages.insert(reinterpret_cast<uintptr_t>(&block.words[0]) / page_size);
        pages.insert(reinterpret_cast<uintptr_t>(&block.words[WORDS - 1]) / page_size);
    }
    return pages.size();
}

// Returns the number of passes per second.
static double serve(std::vector<Block> &sessions, double seconds) {
    using Clock = std::chrono::steady_clock;
    for (Block &session : sessions) std::fill_n(session.words.get(), WORDS, 0);
    auto start = Clock::now();
    std::chrono::duration<double> elapsed;
    size_t passes = 0;
    do {
        for (Block &session : sessions)
            for (size_t word = 0; word < WORDS; word++) session.words[word] += word;
        passes++;
        elapsed = Clock::now() - start;
    } while (elapsed.count() < seconds);
    return passes / elapsed.count();
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: app SECONDS\n");
        return 2;
    }
    Context sessions{"sessions"}, archive{"archive"};
    sessions.blocks.reserve(SESSIONS);
    archive.blocks.reserve(SESSIONS * ENTRIES_PER_SESSION);
    for (size_t session = 0; session < SESSIONS; session++) {
        sessions.keep(Block());
        for (size_t entry = 0; entry < ENTRIES_PER_SESSION; entry++) archive.keep(Block());
    }
    double rate = serve(sessions.blocks, atof(argv[1]));

    sessions.print_hints();
    archive.print_hints();
    printf("pages %zu\npasses_per_second %.0f\n", count_pages(sessions.blocks), rate);
}
