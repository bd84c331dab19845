#include "engine/messages/checkpoint.h"

#include "engine/support/file.h"
#include "engine/support/text.h"

namespace shardscope {

Attachment::Attachment(const std::string& spelling) {
    (trimmed(spelling).starts_with('{') ? text : file) = spelling;
}

std::string Attachment::read() const {
    if (file.empty())
        return text;
    const std::string content = readText(file);
    parseJson(content, file);
    return validUtf8(content);
}

CheckpointRef CheckpointRef::unedited() const {
    CheckpointRef stored = *this;
    stored.edits.clear();
    stored.inputs.clear();
    return stored;
}

} // namespace shardscope
