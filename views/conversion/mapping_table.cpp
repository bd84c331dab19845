#include "views/conversion/mapping_table.h"

#include <QRegularExpression>

namespace shardscope {
namespace {

/// Both names begin with the same layer, which gets a column of its own to leave room for the part that differs.
const QRegularExpression layerPrefix(R"(^(?:\w+\.)*?(?:layers|h)\.(\d+)\.)");

Cell layerOf(const std::string& name) {
    const QString layer = layerPrefix.match(qt(name)).captured(1);
    return {layer, layer.isEmpty() ? -1 : layer.toInt()};
}

Cell withinLayer(const std::string& name) {
    return {qt(name).remove(layerPrefix), qt(name)};
}

} // namespace

MappingTable::MappingTable()
    : TableView("mapping",
                {{tr("Layer"), 56, Column::Right, [this](int row) { return layerOf(m_pairs[row].source); }},
                 {tr("From"), 0, Column::Left, [this](int row) { return withinLayer(m_pairs[row].source); }},
                 {tr("To"), 0, Column::Left, [this](int row) { return withinLayer(m_pairs[row].target); }},
                 {tr("How"), 180, Column::Left, [this](int row) { return Cell{qt(m_pairs[row].change)}; }}}) {
    setTextElideMode(Qt::ElideLeft);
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
