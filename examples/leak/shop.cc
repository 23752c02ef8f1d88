// A small service with a leak to find: see docs/finding-a-leak.md. It runs until it is ended.
#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <thread>
#include <vector>

struct Session {
    std::string user;
    char preferences[2000] = {};
};

struct Request {
    int id;
    std::map<std::string, std::string> headers;
};

std::mt19937 dice;
std::vector<std::vector<int>> prices;
std::map<int, std::unique_ptr<Session>> sessions;
std::deque<std::string> recent_pages;

void load_catalogue() {
    for (int aisle = 0; aisle < 1000; aisle++)
        prices.emplace_back(1024, aisle);
}

Request parse_request(int id) {
    Request request{id, {}};
    request.headers["cookie"] = std::string(20 + dice() % 200, 'c');
    return request;
}

void open_session(const Request &request) {
    auto session = std::make_unique<Session>();
    session->user = request.headers.at("cookie");
    sessions[request.id] = std::move(session);
}

std::string render_page() {
    std::string page;
    for (int items = 1 << dice() % 11; items > 0; items--) {
        long total = 0;
        for (int offer = 0; offer < 128; offer++)
            total += prices[dice() % 50][offer];
        page += "<li>" + std::to_string(total) + "</li>";
    }
    return page;
}

void cache_page(const std::string &page) {
    recent_pages.push_back(page);
    if (recent_pages.size() > 1000)
        recent_pages.pop_front();
}

void handle(int id) {
    Request request = parse_request(id);
    open_session(request);
    if (dice() % 2 == 0)
        return; // Not modified. This path forgets to close the session.
    cache_page(render_page());
    sessions.erase(id);
}

int main() {
    load_catalogue();
    for (int id = 0;; id++) {
        handle(id);
        std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
}
