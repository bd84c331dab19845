#pragma once

#include "engine/messages/mapped_tensors.h"
#include "views/common/table.h"

namespace shardscope {

/// Lists which tensors of the source become which of a target that has another framework's names.
class MappingTable : public TableView {
public:
    MappingTable();
    void setMapping(const std::vector<MappedTensors>& mapping);

private:
    struct Row {
        std::string source, target, change;
    };
    std::vector<Row> m_pairs;
};

} // namespace shardscope
