#include "engine/formats/deepspeed/loss_scaler.h"
#include "engine/formats/deepspeed/neox_config.h"
#include "engine/formats/deepspeed/reader/reading.h"
#include "engine/support/text.h"

namespace shardscope::deepspeed {
namespace {

/// These keys of a model file describe the layout, rather than the user's run.
const std::vector<std::string_view> layoutKeys{"module",
                                               "buffer_names",
                                               "optimizer",
                                               "param_shapes",
                                               "frozen_param_shapes",
                                               "shared_params",
                                               "frozen_param_fragments",
                                               "lr_scheduler",
                                               "dp_world_size",
                                               "mp_world_size",
                                               "global_steps",
                                               "ds_version",
                                               "num_experts",
                                               "checkpoint_parallel_dimensions",
                                               autoEpLayersKey,
                                               excludesFrozenKey};

int degreeOf(const py::Value& value, std::string_view what) {
    if (value.integer() < 1 || value.integer() > maxRanks)
        refuse("its {} is {}, and the limit is {} ranks", what, value.integer(), formatCount(maxRanks));
    return static_cast<int>(value.integer());
}

int highest(const Inventory::Numbers& numbers, std::size_t position) {
    int count = 0;
    for (const std::vector<int>& each : numbers)
        count = std::max(count, each[position] + 1);
    return count;
}

/// Tells whether the model files are ZeRO-3's. An old save of the other kind may lie in the same folder.
bool hasRankModels(const Reading& reading) {
    const Inventory& inventory = reading.inventory;
    if (inventory.models.empty() || inventory.rankModels.empty() || reading.universal)
        return inventory.models.empty() && !inventory.rankModels.empty();
    const auto timeOf = [&](std::string_view prefix) {
        const auto name = std::ranges::find_if(inventory.names, [&](const std::string& each) {
            return each.starts_with(prefix) && each.ends_with("model_states.pt");
        });
        return reading.builder.listing.files.at(*name).stamp().modifiedNs;
    };
    return timeOf("zero_pp_rank_") > timeOf("mp_rank_");
}

EarlyFile firstReadable(const Listing& listing, const std::vector<std::string>& names, PickleCache* cache) {
    for (const std::string& name : names) {
        try {
            const std::unique_ptr<Input> file = (listing.has(name) ? listing.files.at(name) : Location()).open();
            EarlyFile early{name, file->stamp(), readTorchFile(ByteSource(*file), cache)};
            if (early.content.root.isMapping())
                return early;
        } catch (const Error&) {
            continue; // reported when the file is read in its turn
        }
    }
    return {};
}

/// Reads the first model file, and the first optimizer file without and with the prefix `bf16_`.
std::array<EarlyFile, 3> readEarlyFiles(const Reading& reading) {
    const Inventory& inventory = reading.inventory;
    std::array<std::vector<std::string>, 3> names;
    for (const std::vector<int>& at : reading.stage3 ? inventory.rankModels : inventory.models)
        names[0].push_back(reading.stage3 ? rankModelFileName(at[0], at[1]) : modelFileName(at[0]));
    for (const bool bf16 : {false, true})
        for (const std::vector<int>& at : bf16 ? inventory.bf16Shards : inventory.shards)
            names[bf16 ? 2 : 1].push_back(shardFileName(bf16, at[0], at[1]));
    std::array<EarlyFile, 3> files;
    parallelFor(3, [&](Index kind, int) {
        // The cache has no model file yet, so this one's storages name their own file. Other ranks' can then share it.
        files[kind] =
            firstReadable(reading.builder.listing, names[kind], kind == 0 ? &reading.builder.pickles : nullptr);
    });
    return files;
}

void refuseUnsupported(const Reading& reading, const py::Value& shard) {
    const bool hasShards = !shard.isNone() || !reading.inventory.oldShards.empty();
    const py::Value& version = reading.head.isNone() ? shard["ds_version"] : reading.head["ds_version"];
    if (hasShards && (!version.isString() || isOlder(version, {0, 4, 4})))
        refuse("this ZeRO checkpoint is from DeepSpeed {}. Releases before 0.4.4 do not record the order of their flat "
               "parameters, and are not read",
               version.isString() ? version.string() : "0.3 or earlier");
    if (shard["optimizer_state_dict"].find("local_sub_partitions_of_fp32_groups"))
        refuse("this is DeepSpeed's legacy ZeRO stage 1 (legacy_stage1, removed in 0.5.9), which is not read");
    if (reading.builder.listing.folders.contains("offloaded_tensors"))
        refuse("this checkpoint keeps its optimizer state in NVMe swap files (offloaded_tensors), which are not read");
}

void readTopology(Reading& reading, const py::Value& shard) {
    const Inventory& inventory = reading.inventory;
    const py::Value& head = reading.head;
    const py::Value& counts = shard["optimizer_state_dict"]["partition_count"];
    const py::Value listedRanks =
        std::max({highest(inventory.shards, 0), highest(inventory.bf16Shards, 0), highest(inventory.rankModels, 0), 1});
    const py::Value listedModels =
        std::max({highest(inventory.shards, 1), highest(inventory.bf16Shards, 1), highest(inventory.rankModels, 1),
                  highest(inventory.models, 0), highest(inventory.layers, 1), 1});
    Topology& topology = reading.topology();
    topology.dp = degreeOf(head.find("dp_world_size")              ? head["dp_world_size"]
                           : counts.isSequence() && counts.truth() ? counts.elements().front()
                           : counts.truth()                        ? counts
                                                                   : listedRanks,
                           "data-parallel size");
    const int models =
        degreeOf(head.find("mp_world_size") ? head["mp_world_size"] : listedModels, "model-parallel size");
    degreeOf(Index{topology.dp} * models, "number of ranks");
    findUlysses(reading);
    findMics(reading, shard);

    const bool hasLayers = !inventory.layers.empty() || !inventory.layersWithoutAxis.empty();
    const py::Value& inArgs =
        head["args"]
            [head["args"].find("tensor_model_parallel_size") ? "tensor_model_parallel_size" : "model_parallel_size"];
    if (reading.hasSequenceMpu)
        topology.tp = 1;
    else if (const py::Value& recorded = head["checkpoint_parallel_dimensions"]["tp_degree"]; !recorded.isNone())
        topology.tp = degreeOf(recorded, "tensor-parallel size");
    else if (inArgs.kind() == py::Kind::Int && inArgs.integer() > 0 && models % inArgs.integer() == 0)
        topology.tp = degreeOf(inArgs, "tensor-parallel size");
    else
        topology.tp = hasLayers ? std::max(highest(inventory.layers, 1), 1) : models;
    if (models % topology.tp != 0)
        fail("{} has layer files of {} tensor-parallel ranks, which do not divide its {} model-parallel ranks",
             reading.builder.listing.folder.string(), topology.tp, models);
    topology.pp = models / topology.tp;
    topology.dataBeforeExperts = head["ds_config"]["use_data_before_expert_parallelism"].truth();
    reading.details->pipeline = hasLayers || topology.pp > 1 || (!head.isNone() && head["module"].isNone());
    reading.details->layerFilesHaveModelAxis = !inventory.layers.empty() || inventory.layersWithoutAxis.empty();
}

void loadModelFiles(Reading& reading, const EarlyFile& head) {
    LayoutBuilder& builder = reading.builder;
    const Topology& topology = reading.topology();
    // Each rank's model file has its part of the frozen parameters. Without those, the first says all.
    const bool isOneEnough = hasOneModelFile(reading) && !reading.head["frozen_param_shapes"].truth();
    if (isOneEnough)
        reportOneModelFile(reading);
    const int copies = reading.stage3 && !isOneEnough ? topology.dp : 1;
    builder.checkPlausible(Index{copies} * topology.tp * topology.pp);
    std::vector<FileId> others;
    std::vector<py::Value*> otherRoots;
    for (int model = 0; model < topology.tp * topology.pp; ++model) {
        ModelRank& rank = reading.ranks.emplace_back(ModelRank{model / topology.tp, model % topology.tp});
        rank.roots.resize(copies);
        for (int dp = 0; dp < copies; ++dp) {
            const std::string name =
                reading.stage3 ? rankModelFileName(dp, reading.numberInNames(rank, dp)) : modelFileName(model);
            if (dp > 0 && reading.universal && !builder.listing.has(name)) { // only the first is needed to load it
                rank.roots.resize(dp);
                break;
            }
            rank.files.push_back(builder.expect(name, reading.globalRank(rank, dp)));
            if (dp > 0) {
                others.push_back(rank.files.back());
                otherRoots.push_back(&rank.roots[dp]);
            }
        }
        const FileId first = rank.files.front();
        rank.roots.front() = head.becomes(builder.layout.files[first]) ? head.content.root : builder.loadTorch(first);
    }
    builder.loadTorch(others, [&](std::size_t index, const py::Value& root) { *otherRoots[index] = root; });
}

void rejectModelFilesOfOtherSaves(Reading& reading) {
    LayoutBuilder& builder = reading.builder;
    std::vector<std::pair<FileId, py::Value*>> readable;
    std::vector<std::optional<Index>> steps;
    for (ModelRank& rank : reading.ranks) {
        for (std::size_t dp = 0; dp < rank.files.size(); ++dp) {
            reading.blaming(rank.files[dp], [&] { rank.roots[dp].at("module"); });
            if (builder.isIntact(rank.files[dp])) {
                readable.emplace_back(rank.files[dp], &rank.roots[dp]);
                steps.push_back(stepOf(rank.roots[dp]["global_steps"]));
            }
        }
    }
    builder.layout.state.step = steps.empty() ? std::nullopt : mostCommon(steps);
    for (std::size_t i = 0; i < readable.size(); ++i) {
        const auto [file, root] = readable[i];
        if (const std::optional<Index> ranks = stepOf((*root)["dp_world_size"]); ranks && *ranks != reading.dataRanks)
            builder.reject(file, FileStatus::Stray, "stray_shard",
                           fmt::format("is from a save on {} data-parallel ranks, not {}", *ranks, reading.dataRanks));
        else if (steps[i] != builder.layout.state.step)
            builder.reject(file, FileStatus::Stray, "mixed_step",
                           fmt::format("is from step {}, and the other model files from step {}", steps[i].value_or(0),
                                       builder.layout.state.step.value_or(0)));
    }
}

/// A rank without a readable model file borrows a neighbour's, so that its unreadable tensors can be named.
void chooseRoots(Reading& reading) {
    for (ModelRank& rank : reading.ranks) {
        const auto intact =
            std::ranges::find_if(rank.files, [&](FileId file) { return reading.builder.isIntact(file); });
        rank.file = intact == rank.files.end() ? rank.files.front() : *intact;
        if (intact != rank.files.end())
            rank.root = rank.roots[intact - rank.files.begin()];
    }
    for (ModelRank& rank : reading.ranks)
        for (int tp = 0; rank.root.isNone() && tp < reading.topology().tp; ++tp)
            rank.root = reading.ranks[rank.pp * reading.topology().tp + tp].root;
}

bool usesBf16(const Reading& reading) {
    const Inventory& inventory = reading.inventory;
    if (inventory.shards.empty() != inventory.bf16Shards.empty())
        return inventory.shards.empty();
    return reading.head["ds_config"]["bf16"]["enabled"].truth() ||
           reading.head["ds_config"]["bfloat16"]["enabled"].truth();
}

/// DeepSpeed writes the model file first, so a run that dies then leaves one that looks complete.
void reportAbsentShards(Reading& reading) {
    const std::string first = shardFileName(usesBf16(reading), 0, 0);
    reading.builder.report(
        {.code = std::string(finding::missingOptimizer),
         .message = fmt::format("the fp32 masters and optimizer state are missing: none of the {} such as {} is there",
                                counted(reading.topology().ranks(), "optimizer file"), first),
         .advice = "Restore them, or use an earlier checkpoint. With --allow-loss, the weights in training precision "
                   "still convert.",
         .file = first});
}

void readWrappedOptimizer(Reading& reading, ModelRank& rank) {
    const py::Value& saved = rank.root["optimizer"];
    if (!saved.isMapping() || !reading.builder.isIntact(rank.file))
        return;
    const Wrapper wrapper = saved.find("fp32_groups_flat") ? Wrapper::Fused
                            : saved.find("fp32_groups")    ? Wrapper::Unfused
                                                           : Wrapper::None;
    UnshardedOptimizer optimizer{.file = rank.file,
                                 .stateDict = wrapper == Wrapper::None ? saved : saved["optimizer_state_dict"],
                                 .masters = saved[wrapper == Wrapper::Fused ? "fp32_groups_flat" : "fp32_groups"],
                                 .module = reading.topology().pp == 1 ? rank.module : NamedValues(),
                                 .label =
                                     reading.ranks.size() > 1 ? fmt::format("rank.{}.", reading.globalRank(rank)) : ""};
    if (!isOptimizerStateDict(optimizer.stateDict))
        return reading.builder.report({.severity = Severity::Warning,
                                       .code = std::string(finding::unreadState),
                                       .message = "optimizer state in a form that is not PyTorch's"});
    reading.details->wrapper = wrapper;
    for (const NamedShapes& group : parameterShapesOf(rank)) {
        optimizer.names.emplace_back();
        for (const auto& [name, shape] : group)
            optimizer.names.back().push_back(rank.table.obtain(name, shape).name);
    }
    if (!reading.builder.options.names.empty() && optimizer.names.empty()) {
        if (reading.topology().pp > 1)
            refuse("--names cannot name the state of several pipeline stages");
        optimizer.names = parseGroupNames(reading.builder.options.names);
    }
    rank.groups = addOptimizerState(reading.builder, rank.table, optimizer);
}

void readTrainingState(Reading& reading) {
    TrainingState& state = reading.builder.layout.state;
    for (const ModelRank& rank : reading.ranks)
        reading.details->clientStates.push_back(rank.root.isNone() ? py::makeDict() : rank.root.without(layoutKeys));
    const auto first = std::ranges::find_if(reading.ranks, [](const ModelRank& rank) { return !rank.root.isNone(); });
    if (first == reading.ranks.end())
        return;
    state.other = first->root.without(layoutKeys);
    completeNeoxArgs(reading.builder.layout);
    state.scheduler = withGroupsOf(first->root["lr_scheduler"], first->savedGroupCount, first->firstSavedGroups);
    const py::Value& wrapper = wrapperStateOf(reading, *first);
    reading.details->gradientClipping = wrapper["clip_grad"];
    state.lossScaler = wrapper.find("cur_scale") ? makeLossScaler(lossScaleOf(wrapper)) : wrapper["loss_scaler"];
    if (!state.lossScaler.isNone())
        state.lossScale = lossScaleOf(state.lossScaler).scale;
}

void readStage(Reading& reading, const py::Value& shard) {
    const py::Value& wrapper = reading.universal ? *reading.universal : shard["optimizer_state_dict"];
    const std::optional<Index> configured = stepOf(reading.zeroConfig()["stage"]);
    std::optional<Index> saved;
    if (const py::Value& stage = wrapper["zero_stage"]; !stage.isNone()) // an enum may be pickled by its name
        saved = stage.className() != "__builtin__.getattr"                                  ? stage.integer()
                : toText(py::describe(stage)).find("optimizer_states") != std::string::npos ? 1
                                                                                            : 2;
    reading.details->bf16Optimizer = wrapper.isMapping() && !saved && !reading.stage3;
    // Before 0.7.0, stage 1 recorded itself as 2.
    const Index stage = reading.stage3 ? 3
                        : saved && configured != 1
                            ? *saved
                            : configured.value_or(wrapper.isMapping() && reading.head["ds_config"].isString() ? 1 : 0);
    reading.topology().zeroStage = static_cast<int>(std::clamp<Index>(stage, 0, 3));
}

void describe(Reading& reading) {
    Layout& layout = reading.builder.layout;
    const auto trained = std::ranges::find(reading.builder.tensors.all(), TensorKind::Trainable, &Tensor::kind);
    layout.flavour = layout.topology.zeroStage > 0 ? fmt::format("ZeRO-{}", *layout.topology.zeroStage) : "no ZeRO";
    if (trained != reading.builder.tensors.all().end())
        layout.flavour += fmt::format(", {}", nameOf(trained->weightType()));
    for (const auto& [applies, text] :
         {std::pair(reading.details->bf16Optimizer, "BF16_Optimizer"),
          std::pair(reading.details->roundRobin, "round robin"), std::pair(reading.details->pipeline, "pipeline"),
          std::pair(reading.head["num_experts"].truth() && !reading.details->autoEp, "experts")})
        layout.flavour += applies ? fmt::format(", {}", text) : "";
    for (const std::string& variant : variantsOf(reading))
        layout.flavour += ", " + variant;
    if (const py::Value& version = reading.head["ds_version"]; version.isString())
        layout.producer = version.string().ends_with("+shardscope") ? "Shardscope" : "DeepSpeed " + version.string();
    layout.tag = layout.folder.name();
    layout.topology.dp = reading.dataRanks;
    layout.details = reading.details;
}

void accountForOtherFiles(Reading& reading) {
    LayoutBuilder& builder = reading.builder;
    const Topology& topology = reading.topology();
    for (const std::string& name : reading.inventory.names) {
        const bool isSpare =
            name.starts_with("expp_rank_") ||
            (reading.universal && name.starts_with("zero_pp_rank_0_") && name.ends_with("model_states.pt"));
        if (isSpare)
            builder.loadTorch(builder.expect(name));
        else if (!builder.isExpected(name) && !reading.head.isNone())
            builder.addStray(name, fmt::format("it has {} data x {} tensor x {} pipeline ranks at ZeRO stage {}",
                                               topology.dp, topology.tp, topology.pp, *topology.zeroStage));
    }
    if (!reading.inventory.expertOptimizers.empty() && !reading.hasShards && !reading.universal)
        builder.report({.severity = Severity::Warning,
                        .code = std::string(finding::unreadState),
                        .message = "the optimizer state of experts without ZeRO (expp_rank files)"});
}

void run(Reading reading) {
    const Inventory& inventory = reading.inventory;
    reading.stage3 = hasRankModels(reading);
    const auto [head, plainShard, bf16Shard] = readEarlyFiles(reading);
    reading.head = head.content.root;
    const bool bf16 = usesBf16(reading);
    const EarlyFile& firstShard = bf16 ? bf16Shard : plainShard;
    const py::Value& shard = firstShard.content.root;
    refuseUnsupported(reading, shard);
    if (inventory.models.empty() && shard["optimizer_state_dict"].find("fp32_flat_groups"))
        reading.stage3 = true;
    readTopology(reading, shard);
    readStage(reading, shard);
    findAutoEp(reading);

    loadModelFiles(reading, head);
    rejectModelFilesOfOtherSaves(reading);
    chooseRoots(reading);
    const bool isWrapped = reading.head["optimizer"].isMapping();
    const bool listsShards = !(bf16 ? inventory.bf16Shards : inventory.shards).empty();
    reading.hasShards = !reading.universal && !isWrapped && (listsShards || reading.stage3);
    // An engine without an optimizer saves no `param_shapes`; nor did one with experts, before 0.19.3.
    const bool lacksShapes = !reading.head.find("param_shapes") && reading.topology().zeroStage > 0;
    if (reading.hasShards)
        loadShards(reading, bf16, firstShard);
    else if (!reading.universal && !isWrapped && (reading.head["param_shapes"].truth() || lacksShapes))
        reportAbsentShards(reading);

    std::vector<std::string> layerFiles = inventory.names;
    std::erase_if(layerFiles, [](const std::string& name) { return !name.starts_with("layer_"); });
    reading.builder.willParse(layerFiles);
    for (ModelRank& rank : reading.ranks)
        reading.blaming(rank.file, [&] { readModule(reading, rank); }, true);
    reading.details->autoEp ? readAutoEpExperts(reading) : readExperts(reading);
    const std::function<void()> readTiedLayers = readLayers(reading);
    for (ModelRank& rank : reading.ranks) {
        if (isWrapped && !reading.builder.options.names.empty())
            readWrappedOptimizer(reading, rank);
        else
            reading.blaming(
                rank.file, [&] { isWrapped ? readWrappedOptimizer(reading, rank) : readPartitions(reading, rank); },
                true);
    }
    readTiedLayers();
    readTrainingState(reading);
    assemble(reading);
    if (reading.details->autoEp && !reading.universal)
        joinAutoEp(reading.builder, *reading.details->autoEp);
    readSideFiles(reading);
    accountForOtherFiles(reading);
    describe(reading);
}

} // namespace

bool EarlyFile::becomes(File& file) const {
    if (file.name != name)
        return false;
    file.stamp = stamp;
    file.records = content.records;
    return true;
}

void Reading::blaming(FileId file, const std::function<void()>& step, bool evenIfDamaged) const try {
    if (evenIfDamaged || builder.isIntact(file))
        step();
} catch (const Error& error) {
    if (error.kind() != Error::Kind::Input)
        throw;
    builder.reject(file, FileStatus::Damaged, "damaged_shard",
                   fmt::format("is not as DeepSpeed writes it: {}", error.what()));
}

bool isOlder(const py::Value& version, const std::vector<int>& release) {
    if (!version.isString())
        return false;
    const std::string& text = version.string();
    const auto numbers = matchNumbers(text.substr(0, text.find_first_not_of("0123456789.")), "{}.{}.{}");
    // A source tree that was never installed calls itself 0.0.0.
    return numbers && *numbers != std::vector{0, 0, 0} && *numbers < release;
}

bool recognises(const Listing& listing) {
    const Inventory inventory(listing);
    const bool isOtherFile =
        !listing.chosen.empty() && std::ranges::find(inventory.names, listing.chosen) == inventory.names.end();
    const bool isOwnCheckpoint =
        listing.chosen.starts_with("shardscope_rank_") || (isOtherFile && isCheckpointFileName(listing.chosen));
    return inventory.names.size() > inventory.sideFiles.size() && !isOwnCheckpoint;
}

void read(LayoutBuilder& builder) {
    run({builder, Inventory(builder.listing)});
}

void readWithoutShards(LayoutBuilder& builder, const py::Value& optimizer) {
    run({builder, Inventory(builder.listing), optimizer});
}

} // namespace shardscope::deepspeed
