// Ulysses, MiCS and some releases' ZeRO-3 save other sets of files than their parallel sizes suggest. This finds out
// which, and names these and DeepSpeed's other variants for people.

#include "engine/formats/deepspeed/reader/reading.h"
#include "engine/models/split_rules.h"
#include "engine/support/text.h"

namespace shardscope::deepspeed {
namespace {

int rankCountIn(const py::Value& value) {
    return value.kind() == py::Kind::Int && value.integer() > 0 && value.integer() <= maxRanks
               ? static_cast<int>(value.integer())
               : 0;
}

const Inventory::Numbers& listedShards(const Inventory& inventory) {
    return inventory.shards.empty() ? inventory.bf16Shards : inventory.shards;
}

/// Returns the sequence-parallel size if each file's model-parallel rank is its data-parallel rank modulo that.
int sequenceRanksInNames(const Inventory& inventory, int recorded) {
    int ranks = 1;
    for (const std::vector<int>& at : listedShards(inventory))
        ranks = std::max(ranks, at[1] + 1);
    ranks = ranks > 1 ? std::max(ranks, recorded) : 1;
    const auto fits = [&](const std::vector<int>& at) { return at[0] % ranks == at[1]; };
    return std::ranges::all_of(listedShards(inventory), fits) && std::ranges::all_of(inventory.rankModels, fits) ? ranks
                                                                                                                 : 1;
}

} // namespace

void findUlysses(Reading& reading) {
    const py::Value& head = reading.head;
    const py::Value& config = head["ds_config"];
    Details& details = *reading.details;
    const int dp = reading.topology().dp;
    int ranks =
        std::max(rankCountIn(config["sequence_parallel_size"]), rankCountIn(head["args"]["ds_sequence_parallel_size"]));
    // ALST's mpu passes its sequence group off as the model-parallel one, although the engine knows of one such rank.
    if (rankCountIn(head["mp_world_size"]) == 1) {
        const int recorded = rankCountIn(head["checkpoint_parallel_dimensions"]["tp_degree"]);
        if (const int named = sequenceRanksInNames(reading.inventory, recorded); dp % named == 0)
            reading.sequenceRanksInNames = named;
        if (const int proven = std::max(recorded, reading.sequenceRanksInNames); proven > 1 && dp % proven == 0) {
            details.sequenceRanks = proven;
            reading.hasSequenceMpu = true;
            return;
        }
    }
    details.sequenceRanksAreCopies = ranks > 1 && rankCountIn(config["data_parallel_size"]) == dp;
    if (ranks > 1 && (dp % ranks == 0 || details.sequenceRanksAreCopies))
        details.sequenceRanks = ranks;
}

void findMics(Reading& reading, const py::Value& shard) {
    Topology& topology = reading.topology();
    reading.dataRanks = topology.dp;
    if (!reading.stage3 || reading.universal)
        return;
    int size = rankCountIn(reading.zeroConfig()["mics_shard_size"]);
    // A config that was given as a path is saved as that path. Both kinds of file must then agree on the size.
    const int partitions = rankCountIn(shard["optimizer_state_dict"]["partition_count"]);
    if (reading.head["ds_config"].isString() && partitions > 1 && partitions < topology.dp &&
        std::ssize(reading.inventory.rankModels) == partitions &&
        std::ssize(listedShards(reading.inventory)) == partitions)
        size = partitions;
    if (size == 0 || topology.dp % size != 0 || partitions == topology.dp)
        return void(reading.details->micsShardSize = size == topology.dp ? std::optional(size) : std::nullopt);
    reading.details->micsShardSize = topology.dp = size;
}

bool hasOneModelFile(const Reading& reading) {
    const Inventory& inventory = reading.inventory;
    const auto isOfFirstRank = [](const std::vector<int>& at) { return at[0] == 0; };
    // A rank writes its model file before its optimizer file, so a save that was cut short looks different.
    return reading.stage3 && !reading.universal && reading.topology().dp > 1 && !reading.head.isNone() &&
           std::ranges::all_of(inventory.rankModels, isOfFirstRank) &&
           std::ssize(listedShards(inventory)) == reading.topology().ranks();
}

void reportOneModelFile(Reading& reading) {
    reading.builder.report(
        {.severity = Severity::Warning,
         .code = "one_model_file",
         .message = fmt::format("only the first of the {} saved a model file. No parameter is missing, but DeepSpeed "
                                "resumes only with one for each rank, as `reshape` writes them",
                                counted(reading.topology().dp, "rank")),
         .advice = "Resume from the output of `shardscope reshape`."});
}

std::vector<std::string> variantsOf(const Reading& reading) {
    const Details& details = *reading.details;
    const Layout& layout = reading.builder.layout;
    const py::Value& zero = reading.zeroConfig();
    std::vector<std::string> names;
    if (details.sequenceRanks > 1)
        names.push_back(fmt::format("Ulysses over {}", details.sequenceRanks));
    if (details.micsShardSize)
        names.push_back(fmt::format("MiCS with shard size {}", *details.micsShardSize));
    std::vector<std::string> features;
    if (const int size = rankCountIn(zero[hpzSizeKey]); size > 1)
        features.push_back(fmt::format("hpZ over {}", size));
    if (zero["zero_quantized_weights"].truth() || zero["zero_quantized_nontrainable_weights"].truth())
        features.emplace_back("quantized weights");
    if (zero["zero_quantized_gradients"].truth())
        features.emplace_back("quantized gradients");
    if (!features.empty() && layout.topology.zeroStage == 3)
        names.push_back("ZeRO++ with " + join(features, " and "));
    if (std::ranges::any_of(layout.state.groups,
                            [](const ParameterGroup& group) { return group.hyperparameters["use_muon"].truth(); }))
        names.emplace_back("Muon");
    if (layout.topology.tp > 1 && isAutoTp(layout.state.other))
        names.emplace_back("AutoTP");
    if (details.autoEp)
        names.emplace_back("AutoEP");
    if (reading.stage3 && !reading.universal && std::ssize(reading.ranks.front().files) < layout.topology.dp)
        names.emplace_back("one model file");
    return names;
}

} // namespace shardscope::deepspeed
