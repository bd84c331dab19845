#include "engine/formats/deepspeed/example_settings.h"

#include "engine/formats/deepspeed/deepspeed.h"
#include "engine/models/split_rules.h"
#include "engine/support/text.h"

namespace shardscope::deepspeed {

void takeSettingsOf(const Layout& example, Layout& source, ReshapeRequest& request) {
    const auto* theirs = dynamic_cast<const Details*>(example.details.get());
    if (!theirs)
        return;
    const auto* ours = dynamic_cast<const Details*>(source.details.get());
    const auto details = std::make_shared<Details>(ours ? *ours : Details());
    details->roundRobin = theirs->roundRobin;
    details->gradientClipping = theirs->gradientClipping;
    details->subGroupSizes = theirs->subGroupSizes;
    details->maxGroupSizes = theirs->maxGroupSizes;
    details->groupOrder = theirs->groupOrder;
    details->sequenceRanks = theirs->sequenceRanks;
    details->sequenceRanksAreCopies = theirs->sequenceRanksAreCopies;
    details->micsShardSize = theirs->micsShardSize;
    if (!request.micsShardSize && !request.plain && request.zeroStage == 3 && example.format == "deepspeed")
        request.micsShardSize = theirs->micsShardSize;
    request.plain |= details->autoEp && !theirs->autoEp;
    if (theirs->autoEp)
        details->autoEp = theirs->autoEp;
    if (example.topology.tp > 1 && isAutoTp(example.state.other)) {
        details->exampleInfo = example.state.other["universal_checkpoint_info"];
        for (const Tensor& tensor : example.tensors)
            if (tensor.split && request.tp == example.topology.tp && std::ssize(tensor.split->slices) == request.tp)
                details->exampleSplits.emplace(tensor.name, tensor.split);
    }
    source.topology.dataBeforeExperts = example.topology.dataBeforeExperts;
    if (const py::Value config = example.state.other["ds_config"]; config.isMapping()) {
        source.state.other = source.state.other.with("ds_config", config);
        for (py::Value& state : details->clientStates)
            state = state.with("ds_config", config);
    }
    source.details = details;
    if (request.partition.empty() && example.topology.pp > 1 && request.pp == example.topology.pp) {
        std::vector<std::string> firstLayers{"0"};
        for (const auto& [layer, stage] : theirs->stageOfLayer)
            if (stage == std::ssize(firstLayers))
                firstLayers.push_back(std::to_string(layer));
        request.partition = join(firstLayers, ",");
    }
}

} // namespace shardscope::deepspeed
