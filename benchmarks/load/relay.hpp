// The client of a relay.
#pragma once

#include "client.hpp"

// JSON-RPC over a WebSocket, or over keep-alive HTTP for the agents of the `http` scenario.
struct RelayClient : Client {
    enum Opcode { TEXT = 1, CLOSE = 8, PING = 9, PONG = 10 };
    const string name;
    const bool http = pair && scenario.http;
    bool upgraded = false;
    string fragments;

    // The manager is the orchestrator: it creates the session and registers the others.
    RelayClient(const string& session, RelayClient* manager = nullptr, Pair* pair = nullptr, string name = "")
        : Client(session, pair), name(name) {
        if (manager) manager->call("session.register", fill(R"("name":"%","sandboxId":"%")", name, name));
        if (http) return;
        write("GET /rpc HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
              "Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n");
        pump([&] { return upgraded; }, "the WebSocket upgrade");
        call("session.auth", fill(R"("sessionId":"%","token":"%","sandboxName":%,"push":false,"batch":true)",
                                  session, TOKEN, manager ? '"' + name + '"' : "null"));
    }

    Json call(string_view method, string_view params) {
        string request = fill(R"({"jsonrpc":"2.0","id":"call","method":"%","params":{%}})", method, params);
        return exchange(wrap(request));
    }

    void subscribe() {
        if (http) acknowledge();
        else call("message.subscribe", fill(R"("prefetch":%)", PREFETCH));
    }

    void publish() {
        string calls;
        for (int i = 0; i < scenario.batch; i++, pair->sent++)
            calls += fill(R"(%{"jsonrpc":"2.0","id":%,"method":"message.send",)"
                          R"("params":{"to":"%","type":"load","idempotencyKey":"%","payload":%}})",
                          i ? "," : "", pair->sent, pair->inbox, pair->next_key(), pair->next_payload());
        write(wrap(scenario.batch > 1 ? '[' + calls + ']' : calls));
    }

    // Over HTTP the acknowledgements ride on the next long poll.
    void acknowledge() override {
        string ids;
        for (const string& id : std::exchange(unacked, {})) ids += (ids.empty() ? "" : ",") + id;
        write(wrap(http ? fill(R"({"jsonrpc":"2.0","id":"poll","method":"message.recv",)"
                               R"("params":{"wait":30000,"lease":30000,"ack":[%]}})", ids)
                        : fill(R"({"jsonrpc":"2.0","method":"message.ack","params":{"ids":[%]}})", ids)));
    }

    bool inboxes_empty() {
        for (Json agent : call("session.agents", "")["agents"].items())
            if (number(agent["pending"].text)) return false;
        return true;
    }

    void deliver(Json message) {
        pair->receive(message["payload"]);
        unacked.emplace_back(message["id"].text);
        if (!http && scenario.batch == 1) acknowledge();
    }

    void dispatch(string_view text) {
        for (Json item : Json::take(text).items()) {
            Json result = item["result"];
            bool pushed = !result && pair && item["method"].text == R"("message")";
            require(result || pushed, "the relay said:", item.text);
            if (pushed) deliver(item["params"]);
            else if (string_view id = item["id"].text; id == R"("call")") answer = result.text;
            else if (id == R"("poll")") {
                for (Json message : result["messages"].items()) deliver(message);
                acknowledge();
            } else pair->confirm(result["ok"].text == "true", item);
        }
    }

    string wrap(string_view body, Opcode opcode = TEXT) const {
        size_t size = body.size();  // always below 64 KiB
        if (http)
            return fill("POST /rpc HTTP/1.1\r\nHost: 127.0.0.1\r\nX-Session-Id: %\r\nX-Auth-Token: %\r\n"
                        "X-Sandbox-Name: %\r\nContent-Length: %\r\n\r\n%", session, TOKEN, name, size, body);
        string frame{char(0x80 | opcode), char(0x80 | std::min<size_t>(size, 126))}, mask = "mask";
        if (size >= 126) frame += {char(size >> 8), char(size)};
        frame += mask;
        for (size_t i = 0; i < size; i++) frame += body[i] ^ mask[i % 4];
        return frame;
    }

    size_t parse(string_view data) override { return upgraded ? parse_frame(data) : parse_response(data); }

    size_t parse_frame(string_view data) {
        if (data.size() < 2) return 0;
        size_t size = data[1] & 0x7f, start = size == 127 ? 10 : size == 126 ? 4 : 2;
        if (start > 2) size = 0;
        for (size_t i = 2; i < std::min(start, data.size()); i++) size = size << 8 | uint8_t(data[i]);
        if (data.size() < start + size) return 0;
        int opcode = data[0] & 0x0f, last = data[0] & 0x80;
        require(opcode != CLOSE, "the relay closed a WebSocket");
        if (opcode == PING) write(wrap(data.substr(start, size), PONG));
        if (opcode < CLOSE) fragments += data.substr(start, size);
        if (opcode < CLOSE && last) dispatch(std::exchange(fragments, ""));
        return start + size;
    }

    size_t parse_response(string_view data) {
        if (data.find("\r\n\r\n") == data.npos) return 0;
        string head(data.substr(0, data.find("\r\n\r\n") + 4)), field = "\ncontent-length:";
        require(number(head.substr(8)) == (http ? 200 : 101), "the relay said:", data);
        if ((upgraded = !http)) return head.size();
        for (char& c : head) c = std::tolower(c);
        require(head.find(field) != head.npos, "expected a Content-Length in", head);
        size_t size = number(head.substr(head.find(field) + field.size()));
        if (data.size() < head.size() + size) return 0;
        dispatch(data.substr(head.size(), size));
        return head.size() + size;
    }
};
