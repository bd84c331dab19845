// The names of the files do not say whether they hold shards, copies or slices. Their contents decide it here.

#include "engine/formats/ranks/ranks.h"

#include "engine/formats/common/state_dict.h"
#include "engine/formats/common/target_builder.h"
#include "engine/formats/ranks/details.h"

#include <algorithm>

namespace shardscope::ranks {
namespace {

/// Under DDP every rank saves the same model, apart from buffers such as running statistics. If some weights differ all
/// the same, comparing the replicas finds them.
bool areCopies(const py::List& roots) {
    if (roots.size() < 2)
        return false;
    std::string key;
    const NamedValues first = flattenStateDict(stateDictIn(roots[0], key));
    const NamedValues second = flattenStateDict(stateDictIn(roots[1], key));
    double balance = 0;
    for (std::size_t index = 0; index < first.size() && first.size() == second.size(); ++index) {
        if (!first[index].second.isTensor() || !second[index].second.isTensor())
            continue;
        const py::TensorView& a = first[index].second.tensor();
        const py::TensorView& b = second[index].second.tensor();
        if (a.shape != b.shape)
            return false;
        const bool isEqual = a.storage->crc && a.storage->crc == b.storage->crc && a.offset == b.offset;
        balance += static_cast<double>(elementsOf(a.shape)) * (isEqual ? 1 : -100);
    }
    return balance > 0;
}

} // namespace

py::Value stateDictIn(const py::Value& root, std::string& key) {
    for (const std::string_view usual : {"state_dict", "model_state_dict", "model", "module", "model_state", "net"}) {
        if (root[usual].isMapping() && holdsTensor(root[usual])) {
            key = usual;
            return root[usual];
        }
    }
    key.clear();
    if (!root.isMapping() || isOptimizerStateDict(root))
        refuse("it holds no model's state dict");
    return root;
}

void read(LayoutBuilder& builder) {
    const auto details = std::make_shared<Details>();
    details->series = chooseSeries(builder);
    const std::string& format = builder.layout.format;
    py::List roots = firstRootsOf(builder.listing, details->series.model, format == seriesFormat ? 2 : 1);
    std::erase_if(roots, [](const py::Value& root) { return !root.isMapping() || isOptimizerStateDict(root); });
    const py::Value first = roots.empty() ? py::Value() : roots.front();
    if (format == verlFormat || holdsSharded(first) ||
        (format == seriesFormat && builder.options.rules.empty() && areCopies(roots)))
        readSharded(builder, *details, first);
    else
        readSlices(builder, *details, first);
    builder.layout.details = details;
}

void saveLike(const Layout& example, Layout& source) {
    const auto* theirs = dynamic_cast<const Details*>(example.details.get());
    if (!theirs || !theirs->ruleSettings.isNone())
        return;
    const auto details = std::make_shared<Details>(*theirs);
    const auto* own = dynamic_cast<const Details*>(source.details.get());
    details->rests = own ? own->rests : py::List();
    details->extraStates = own ? own->extraStates : py::List();
    source.details = details;
}

void write(TargetBuilder& builder) {
    const std::string& format = builder.target.layout.format;
    const auto* details = dynamic_cast<const Details*>(builder.source.details.get());
    const bool isSharded = details && details->ruleSettings.isNone();
    const bool asksForSlices = builder.reshape.tp > 1 && builder.source.topology.tp == 1;
    format == verlFormat || (format == seriesFormat && isSharded && !asksForSlices) ? writeSharded(builder)
                                                                                    : writeSlices(builder);
}

} // namespace shardscope::ranks
