#include "app/s3/text.h"

#include <aws/common/uri.h>
#include <aws/common/xml_parser.h>

#include <algorithm>

namespace shardscope::s3 {
namespace {

std::string converted(std::string_view text, int (*append)(aws_byte_buf*, const aws_byte_cursor*)) {
    aws_byte_buf buffer{};
    aws_byte_buf_init(&buffer, aws_default_allocator(), 3 * text.size() + 1);
    const aws_byte_cursor cursor = cursorOf(text);
    append(&buffer, &cursor);
    std::string result(textOf(aws_byte_cursor_from_buf(&buffer)));
    aws_byte_buf_clean_up(&buffer);
    return result;
}

int addElement(aws_xml_node* node, void* parent) {
    XmlElement& outer = *static_cast<XmlElement*>(parent);
    XmlElement& element = outer.children.emplace_back();
    element.name = textOf(aws_xml_node_get_name(node));
    if (outer.name.empty() || element.name == "Contents" || element.name == "CommonPrefixes")
        return aws_xml_node_traverse(node, addElement, &element);
    aws_byte_cursor body{};
    if (aws_xml_node_as_body(node, &body) != AWS_OP_SUCCESS)
        return AWS_OP_ERR;
    element.text = converted(textOf(body), [](aws_byte_buf* to, const aws_byte_cursor* from) {
        return aws_byte_buf_append_unescaped_xml(aws_default_allocator(), *from, to);
    });
    return AWS_OP_SUCCESS;
}

} // namespace

std::string encodedPath(std::string_view text) {
    return converted(text, aws_byte_buf_append_encoding_uri_path);
}

std::string encodedParameter(std::string_view text) {
    return converted(text, aws_byte_buf_append_encoding_uri_param);
}

std::string decodedKey(std::string text) {
    std::ranges::replace(text, '+', ' ');
    return converted(text, aws_byte_buf_append_decoding_uri);
}

XmlElement XmlElement::parse(std::string_view document) {
    XmlElement outside;
    const aws_xml_parser_options options{
        .doc = cursorOf(document), .on_root_encountered = addElement, .user_data = &outside};
    const bool isXml = aws_xml_parse(aws_default_allocator(), &options) == AWS_OP_SUCCESS && !outside.children.empty();
    return isXml ? std::move(outside.children.front()) : XmlElement();
}

std::string XmlElement::operator[](std::string_view child) const {
    const auto found = std::ranges::find(children, child, &XmlElement::name);
    return found == children.end() ? std::string() : found->text;
}

} // namespace shardscope::s3
