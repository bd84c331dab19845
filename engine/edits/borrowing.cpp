#include "engine/edits/borrowing.h"

namespace shardscope {

std::vector<Tensor> borrowTensors(Layout& layout, const Layout& other, std::string_view prefix) {
    const auto first = static_cast<FileId>(layout.files.size());
    for (File file : other.files) {
        file.name.insert(0, prefix);
        file.rank = 0;
        file.onlyForResuming = false;
        file.isBorrowed = true;
        for (Record& record : file.records)
            record.slack = record.slack == Record::Slack::Unused ? Record::Slack::Duplicate : record.slack;
        layout.files.push_back(std::move(file));
    }
    std::vector<Tensor> tensors = other.tensors;
    Placement::MovedShards moved;
    for (Tensor& tensor : tensors)
        for (Content& content : tensor.contents)
            for (Replica& replica : content.replicas)
                for (Part& part : replica)
                    part.placement.renumberFiles(first, moved);
    return tensors;
}

} // namespace shardscope
