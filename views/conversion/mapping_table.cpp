#include "views/conversion/mapping_table.h"

namespace shardscope {

MappingTable::MappingTable()
    : TableView("mapping",
                {{tr("From"), 0, Column::Left, [this](int row) { return Cell{qt(m_pairs[row].source)}; }},
                 {tr("To"), 0, Column::Left, [this](int row) { return Cell{qt(m_pairs[row].target)}; }},
                 {tr("How"), 190, Column::Left, [this](int row) { return Cell{qt(m_pairs[row].change)}; }}}) {
    // Names differ at both ends, in the layer and in the tensor.
    setTextElideMode(Qt::ElideMiddle);
}

void MappingTable::setMapping(const std::vector<MappedTensors>& mapping) {
    m_pairs.clear();
    for (const MappedTensors& mapped : mapping)
        for (const std::string& source : mapped.sources)
            for (const std::string& target : mapped.targets)
                m_pairs.push_back({source, target, mapped.change});
    setRowCount(m_pairs.size());
}

} // namespace shardscope
