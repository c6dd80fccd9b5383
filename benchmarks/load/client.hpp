// The scenarios, and what the clients of both servers share.
#pragma once

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <functional>
#include <iostream>
#include <map>
#include <utility>
#include <vector>

#include "json.hpp"

using std::string, std::string_view, std::chrono_literals::operator""s;

struct Scenario {
    int pairs;
    int batch;   // sends in one write; the next write waits for all their confirmations
    int window;  // most messages of one pair that are sent and not yet received
    bool http = false;
};
const std::map<string, Scenario> SCENARIOS = {
    {"single", {32, 1, 256}},     {"pipelined", {32, 16, 256}}, {"latency", {1, 1, 1}},
    {"http", {32, 1, 256, true}}, {"idle", {0, 0, 0}}};
const size_t PAYLOAD_BYTES = 256, PREFETCH = 1000, IDLE_CONNECTIONS = 1000, IDLE_PER_SESSION = 100;
const double WARM_UP_SECONDS = 0.1, STALL_SECONDS = 10;
const string TOKEN = "benchmark-session-token";

Scenario scenario;
uint16_t port;
std::vector<double> latencies;
double stop_sending_at = 0;
const int poller = epoll_create1(0);

void require(bool holds, string_view problem, string_view detail = "") {
    if (holds) return;
    std::cerr << "load: " << problem << ' ' << detail.substr(0, 200) << '\n';
    std::exit(1);
}

double now() { return std::chrono::steady_clock::now().time_since_epoch() / 1.0s; }

long number(string_view text) {
    long value = 0;
    text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
    auto parsed = std::from_chars(text.data(), text.data() + text.size(), value);
    require(parsed.ec == std::errc(), "expected a number, got:", text);
    return value;
}

// Puts the values in place of the pattern's % signs.
template <class... Values>
string fill(string_view pattern, const Values&... values) {
    string text;
    auto put = [&](const auto& value) {
        text += pattern.substr(0, pattern.find('%'));
        pattern.remove_prefix(pattern.find('%') + 1);
        if constexpr (std::is_arithmetic_v<std::decay_t<decltype(value)>>) text += std::to_string(value);
        else text += value;
    };
    (put(values), ...);
    return text.append(pattern);
}

// What one sender and its receiver have seen, and the checks on it.
struct Pair {
    long index, sent = 0, confirmed = 0, received = 0;
    string inbox = fill("receiver-%", index);
    std::function<void()> publish = {};  // sends one batch
    double sent_at = 0;

    string next_key() const { return fill("%-%", index, sent); }
    string next_payload() const {
        string text = fill(R"({"pair":%,"seq":%,"pad":")", index, sent);
        return text.append(PAYLOAD_BYTES - text.size() - 2, 'x') + "\"}";
    }

    void send_if_ready() {
        if (confirmed < sent || sent - received + scenario.batch > scenario.window) return;
        if ((sent_at = now()) < stop_sending_at) publish();
    }

    void confirm(bool stored, Json answer) {
        require(stored && ++confirmed <= sent, "unexpected confirmation:", answer.text);
    }

    void receive(Json payload) {
        bool expected = number(payload["pair"].text) == index && number(payload["seq"].text) == received++;
        require(expected, "lost, repeated or out of order at", payload.text);
        if (scenario.window == 1) latencies.push_back(now() - sent_at);
    }
};

// One TCP connection. Writes block, which is safe: the windows keep them within the socket buffers.
struct Client {
    const string session;
    Pair* const pair;  // null on the connection that manages the session
    const int fd = socket(AF_INET, SOCK_STREAM, 0);
    string input, answer;
    std::vector<string> unacked;

    virtual size_t parse(string_view data) = 0;  // handles one unit: its size, or 0 if it is incomplete
    virtual void acknowledge() = 0;              // all of `unacked`, in one write

    Client(const string& session, Pair* pair) : session(session), pair(pair) {
        sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
        epoll_event event{EPOLLIN, {this}};
        int on = 1;
        require(connect(fd, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0, "cannot connect");
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
        epoll_ctl(poller, EPOLL_CTL_ADD, fd, &event);
    }

    // Serves every connection until `done`.
    static void pump(const std::function<bool()>& done, string_view awaited, double deadline = now()) {
        for (epoll_event events[128]; !done();) {
            require(now() < deadline + STALL_SECONDS, "gave up waiting for", awaited);
            int count = epoll_wait(poller, events, std::size(events), 5);
            for (int i = 0; i < count; i++) static_cast<Client*>(events[i].data.ptr)->read();
        }
    }
    static void pump_until(double end) { pump([=] { return now() >= end; }, "the clock", end); }

    void read() {
        static char chunk[1 << 16];
        ssize_t size = recv(fd, chunk, sizeof chunk, 0);
        require(size > 0, "the server closed a connection");
        string_view rest = input.append(chunk, size);
        while (size_t used = parse(rest)) rest.remove_prefix(used);
        input.erase(0, input.size() - rest.size());
        if (!unacked.empty()) acknowledge();
        if (pair) pair->send_if_ready();
    }

    void write(string_view data) {
        require(send(fd, data.data(), data.size(), MSG_NOSIGNAL) == ssize_t(data.size()), "cannot write");
    }

    Json exchange(string_view request) {
        answer.clear();
        write(request);
        pump([&] { return !answer.empty(); }, "an answer");
        return {answer};
    }
};
