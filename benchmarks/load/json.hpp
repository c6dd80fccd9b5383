// Just enough JSON to read the answers.
#pragma once

#include <algorithm>
#include <cstring>
#include <string_view>
#include <vector>

using std::string_view;

// A view of one JSON value, parsed on demand. A missing member is an empty view.
struct Json {
    string_view text;
    explicit operator bool() const { return !text.empty(); }

    // Removes the next value, and the separators before it, from `rest`.
    static Json take(string_view& rest) {
        rest.remove_prefix(std::min(rest.find_first_not_of(" \t\r\n,:"), rest.size()));
        size_t end = 0;
        for (int depth = 0; end < rest.size(); end++) {
            char c = rest[end];
            if (c == '"') while (++end < rest.size() && rest[end] != '"') end += rest[end] == '\\';
            else if (c == '{' || c == '[') depth++;
            else if (depth > 0) depth -= c == '}' || c == ']';
            else if (std::strchr(" \t\r\n,:}]", c)) break;
        }
        Json value{rest.substr(0, end)};
        rest.remove_prefix(value.text.size());
        return value;
    }

    Json operator[](string_view key) const {
        for (string_view rest = text.substr(0, 1) == "{" ? text.substr(1) : ""; Json name = take(rest);)
            if (Json value = take(rest); name.text.substr(1, name.text.size() - 2) == key) return value;
        return {};
    }

    // The elements of an array; any other value stands for itself.
    std::vector<Json> items() const {
        if (text.substr(0, 1) != "[") return {*this};
        std::vector<Json> found;
        for (string_view rest = text.substr(1); Json item = take(rest);) found.push_back(item);
        return found;
    }
};
