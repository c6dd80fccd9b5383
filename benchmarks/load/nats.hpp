// The client of NATS JetStream.
#pragma once

#include "client.hpp"

// The NATS text protocol. A session is a stream; an inbox is a subject with a durable push consumer.
struct NatsClient : Client {
    const string reply_to;

    // The manager creates the stream. Retention by limits spares NATS a removal for each acknowledgement.
    NatsClient(const string& session, NatsClient* manager = nullptr, Pair* pair = nullptr, string name = "")
        : Client(session, pair), reply_to(fill("_INBOX.%.%", session, manager ? name : "manager")) {
        string options = fill(R"({"verbose":false,"headers":true,"auth_token":"%"})", TOKEN);
        exchange(fill("CONNECT %\r\nSUB % 1\r\nPING\r\n", options, reply_to));
        if (manager) return;
        string_view config = R"({"name":"%","subjects":["%.*"],"storage":"file","retention":"limits"})";
        call("STREAM.CREATE." + session, fill(config, session, session));
    }

    Json call(string_view api, string_view body) {
        return exchange(fill("PUB $JS.API.% % %\r\n%\r\n", api, reply_to, body.size(), body));
    }

    void subscribe() {
        string subject = session + "." + pair->inbox;
        write(fill("SUB deliver.% 2\r\n", subject));
        call("CONSUMER.DURABLE.CREATE." + subject,
             fill(R"({"stream_name":"%","config":{"durable_name":"%","filter_subject":"%",)"
                  R"("deliver_subject":"deliver.%","ack_policy":"explicit","max_ack_pending":%}})",
                  session, pair->inbox, subject, subject, PREFETCH));
    }

    void publish() {
        string commands;
        for (int i = 0; i < scenario.batch; i++, pair->sent++) {
            string head = fill("NATS/1.0\r\nNats-Msg-Id: %\r\n\r\n", pair->next_key());
            commands += fill("HPUB %.% % % %\r\n%%\r\n", session, pair->inbox, reply_to, head.size(),
                             head.size() + PAYLOAD_BYTES, head, pair->next_payload());
        }
        write(commands);
    }

    void acknowledge() override {
        string commands;
        for (const string& subject : std::exchange(unacked, {})) commands += fill("PUB % 0\r\n\r\n", subject);
        write(commands);
    }

    bool inboxes_empty() {
        for (Json consumer : call("CONSUMER.LIST." + session, "")["consumers"].items())
            if (number(consumer["num_pending"].text) + number(consumer["num_ack_pending"].text)) return false;
        return true;
    }

    size_t parse(string_view data) override {
        size_t line_end = data.find("\r\n"), start = line_end + 2;
        if (line_end == data.npos) return 0;
        std::vector<string_view> words;  // [H]MSG subject sid [reply] [header-bytes] total-bytes
        for (size_t at = 0; at <= line_end; at += words.back().size() + 1)
            words.push_back(data.substr(at, std::min(data.find(' ', at), line_end) - at));
        require(words[0] != "-ERR", "NATS said:", data);
        if (words[0] == "PING") write("PONG\r\n");
        if (words[0] == "PONG") answer = "{}";
        if (words[0] != "MSG" && words[0] != "HMSG") return start;
        size_t size = number(words.back()), head = words[0] == "HMSG" ? number(words[words.size() - 2]) : 0;
        if (data.size() < start + size + 2) return 0;
        string_view text = data.substr(start + head, size - head);
        Json body = Json::take(text);
        if (words[1] == reply_to) {
            require(!body["error"], "NATS said:", body.text);
            if (body["type"]) answer = body.text;  // only answers of the API have a type
            else pair->confirm(body["seq"] && !body["duplicate"], body);
        } else {
            pair->receive(body);
            unacked.emplace_back(words[3]);
            if (scenario.batch == 1) acknowledge();
        }
        return start + size + 2;
    }
};
