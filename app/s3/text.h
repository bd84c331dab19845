#pragma once

// These convert between our strings and the text that S3 and AWS's library use.

#include <aws/common/byte_buf.h>

#include <string>
#include <vector>

namespace shardscope::s3 {

inline aws_byte_cursor cursorOf(std::string_view text) {
    return aws_byte_cursor_from_array(text.data(), text.size());
}

inline std::string_view textOf(aws_byte_cursor cursor) {
    return {reinterpret_cast<const char*>(cursor.ptr), cursor.len};
}

/// A path keeps its slashes.
std::string encodedPath(std::string_view text);
std::string encodedParameter(std::string_view text);
/// Decodes a key of a listing, in which a plus stands for a space.
std::string decodedKey(std::string text);

/// An element of an answer. Only those that S3 nests have children.
struct XmlElement {
    std::string name;
    std::string text;
    std::vector<XmlElement> children;

    /// A document that is not XML gives an element without a name.
    static XmlElement parse(std::string_view document);
    /// Returns the text of the first child of that name, or nothing.
    std::string operator[](std::string_view child) const;
};

} // namespace shardscope::s3
