// Puts the same verified load on a relay or on NATS JetStream. compare.py drives it.
//
// Every send carries a deduplication key and is confirmed once stored. Every message is acknowledged;
// neither server is asked to answer that, so each must show empty inboxes before the clock stops.
// An error, a stall, or a message lost, repeated or out of order ends the run with status 1.

#include <deque>

#include "nats.hpp"
#include "relay.hpp"

// Lets the parent sample the server: prints a line and waits for one.
void checkpoint() {
    std::cout << "checkpoint" << std::endl;
    std::cin.ignore(1024, '\n');
}

string new_session() { return fill("s%", std::chrono::system_clock::now().time_since_epoch().count()); }

template <class Protocol>
void measure_idle() {
    std::deque<Protocol> managers, receivers;
    std::deque<Pair> pairs;
    for (size_t i = 0; i < IDLE_PER_SESSION + IDLE_CONNECTIONS; i++) {
        if (i == IDLE_PER_SESSION) checkpoint();  // the first session pays the one-time costs
        if (i % IDLE_PER_SESSION == 0) managers.emplace_back(new_session());
        Pair& pair = pairs.emplace_back(Pair{long(i)});
        receivers.emplace_back(managers.back().session, &managers.back(), &pair, pair.inbox).subscribe();
    }
    Client::pump_until(now() + 0.3);
    checkpoint();
    std::cout << fill(R"({"connections":%})", IDLE_CONNECTIONS) << '\n';
}

template <class Protocol>
void measure_traffic(double seconds) {
    Protocol manager(new_session());
    std::deque<Protocol> clients;
    std::deque<Pair> pairs;
    for (int i = 0; i < scenario.pairs; i++) {
        Pair& pair = pairs.emplace_back(Pair{i});
        clients.emplace_back(manager.session, &manager, &pair, pair.inbox).subscribe();
        Protocol& sender = clients.emplace_back(manager.session, &manager, &pair, fill("sender-%", i));
        pair.publish = [&sender] { sender.publish(); };
    }
    // Sends for a while, then drains. Returns the number of messages since the start.
    auto run = [&](double duration) {
        latencies.clear();
        stop_sending_at = now() + duration;
        for (Pair& pair : pairs) pair.send_if_ready();
        Client::pump_until(stop_sending_at);
        long messages = 0;
        for (Pair& pair : pairs) {
            Client::pump([&] { return pair.confirmed == pair.sent; }, "a confirmation");
            Client::pump([&] { return pair.received == pair.sent; }, "a confirmed message");
            messages += pair.sent;
        }
        Client::pump([&] { return manager.inboxes_empty(); }, "an acknowledgement to take effect");
        return messages;
    };
    long warm_up = run(WARM_UP_SECONDS);
    checkpoint();
    double started = now(), cpu_started = std::clock();
    long messages = run(seconds) - warm_up;
    double elapsed = now() - started, cpu = (std::clock() - cpu_started) / CLOCKS_PER_SEC;
    checkpoint();
    Client::pump_until(now() + 0.02);  // a late duplicate still fails the run

    std::sort(latencies.begin(), latencies.end());
    auto percentile = [](int rank) { return latencies[latencies.size() * rank / 100] * 1e6; };
    string tail = latencies.empty() ? "" : fill(R"(,"p50_us":%,"p99_us":%)", percentile(50), percentile(99));
    std::cout << fill(R"({"messages":%,"seconds":%,"cpu_seconds":%%})", messages, elapsed, cpu, tail) << '\n';
}

int main(int argc, char** argv) {
    require(argc == 5 && SCENARIOS.count(argv[2]), "usage: load relay|nats SCENARIO PORT SECONDS");
    bool nats = string(argv[1]) == "nats";
    scenario = SCENARIOS.at(argv[2]);
    port = number(argv[3]);
    double seconds = std::stod(argv[4]);
    if (scenario.pairs == 0) nats ? measure_idle<NatsClient>() : measure_idle<RelayClient>();
    else nats ? measure_traffic<NatsClient>(seconds) : measure_traffic<RelayClient>(seconds);
}
