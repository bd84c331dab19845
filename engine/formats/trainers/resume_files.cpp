#include "engine/formats/trainers/resume_files.h"

#include "engine/formats/common/state_dict.h"
#include "engine/formats/common/target_builder.h"
#include "engine/formats/trainers/full_state.h"
#include "engine/formats/trainers/saved_models.h"
#include "engine/formats/trainers/trainer_folder.h"
#include "engine/formats/trainers/training_arguments.h"
#include "engine/support/text.h"

#include <algorithm>

namespace shardscope {
namespace {

/// No checkpoint records how many GPUs the next run's machines have, and most have this many.
constexpr int gpusOfOneMachine = 8;

bool hasFileNamed(const Layout& layout, std::string_view name) {
    return std::ranges::find(layout.files, name, &File::name) != layout.files.end();
}

/// A distributed rank saves a list with the state of each GPU of its machine, and only its own GPU has drawn numbers.
/// The Trainer in a single process saves one tensor. Returns None if the saved file suits the new rank as it is.
py::Value withGpuStateFor(const TargetBuilder& builder, const Location& file, int savedRank, int rank) {
    const Layout& output = builder.target.layout;
    const bool isTrainer = builder.source.trainer->kind == TrainerKind::Trainer;
    const bool takesList = !isTrainer || output.topology.ranks() > 1 || output.format != plainFormat;
    const std::string_view key = isTrainer ? "cuda" : "torch_cuda_manual_seed";
    const py::Value state = loadTrainerFile(file);
    const py::Value& saved = state[key];
    const bool isList = saved.isSequence() && !saved.elements().empty();
    if ((!isList && !saved.isTensor()) || (isList == takesList && rank == savedRank))
        return {};
    const py::Value own = isList ? saved.elements()[savedRank % saved.elements().size()] : saved;
    const std::size_t gpus = std::max<std::size_t>(isList ? saved.elements().size() : 1,
                                                   std::min(output.topology.ranks(), gpusOfOneMachine));
    return state.with(key, takesList ? py::makeList(py::List(gpus, own)) : own);
}

void addScaler(TargetBuilder& builder) {
    const py::Value& scaler = builder.source.state.lossScaler;
    const std::optional<double> scale = py::scalarOf(scaler["cur_scale"]);
    const auto isHalf = [](const Tensor& tensor) { return tensor.group && tensor.weightType() == DType::F16; };
    if (!scale || std::ranges::none_of(builder.source.tensors, isHalf))
        return;
    const Index window = std::max<Index>(stepOf(scaler["scale_window"]).value_or(2000), 1);
    // DeepSpeed starts its last overflow at -1.
    const std::optional<Index> overflow = stepOf(scaler["last_overflow_iter"]);
    const Index calmSteps = stepOf(scaler["cur_iter"]).value_or(0) - (overflow ? *overflow + 1 : 0);
    builder.appendArchive(builder.addFile(std::string(scalerFile)),
                          py::makeDict({{"scale", *scale},
                                        {"growth_factor", 2.0},
                                        {"backoff_factor", 0.5},
                                        {"growth_interval", window},
                                        {"_growth_tracker", std::max<Index>(calmSteps, 0) % window}}));
}

} // namespace

void nameFilesAsAccelerate(TargetBuilder& builder) {
    Target& target = builder.target;
    const int number = builder.source.trainer->modelNumber;
    if (target.layout.format != "deepspeed") {
        for (File& file : target.layout.files)
            if (const std::string first = file.name.substr(0, file.name.find('/'));
                modelNumberIn(first) == 0 && (namesSavedModel(first) || namesSavedOptimizer(first)))
                file.name = nameForModel(file.name, number);
        return;
    }
    const std::string old = std::exchange(target.layout.tag, nameForModel(acceleratesTag, number));
    for (File& file : target.layout.files)
        if (file.name.starts_with(old + '/'))
            file.name.replace(0, old.size(), target.layout.tag);
    // The marker is the writer's last file, and the folder has only one.
    if (target.layout.files.back().name == "latest") {
        target.layout.files.pop_back();
        target.images.pop_back();
    }
    if (number == 0)
        builder.appendBytes(builder.addFile("latest"),
                            nameForModel(acceleratesTag, static_cast<int>(builder.source.otherModels.size())));
}

// Trainers seed all ranks alike by default, so a new rank can go on from an old one's state.
void dealRandomStates(TargetBuilder& builder, const std::map<int, Location>& saved) {
    if (saved.empty())
        return;
    const int ranks = builder.target.layout.topology.ranks();
    auto next = saved.begin();
    for (int rank = 0; rank < ranks; ++rank) {
        const std::string name = randomStateFileName(builder.source.trainer->kind, rank, ranks);
        const auto& [savedRank, file] = *next;
        if (const py::Value changed = withGpuStateFor(builder, file, savedRank, rank); changed.isNone()) {
            builder.addCopy(name, file);
        } else {
            builder.addRewritten(name, file, "");
            builder.appendArchive(static_cast<FileId>(builder.target.layout.files.size() - 1), changed);
        }
        next = std::next(next) == saved.end() ? saved.begin() : std::next(next);
    }
    if (ranks > std::ssize(saved))
        builder.warn(fmt::format("random states were saved for {}, and the further ranks repeat them in turn",
                                 counted(std::ssize(saved), "rank")));
}

void addSchedulerAndScaler(TargetBuilder& builder) {
    const Layout& source = builder.source;
    const Layout& output = builder.target.layout;
    const std::string scheduler = schedulerFileName(*source.trainer);
    // Under DeepSpeed, a scheduler that the engine owns lies in the model file alone.
    const bool staysInEngine = isOfDeepSpeed(output.format) && isOfDeepSpeed(source.format) &&
                               !(source.trainer->location / scheduler).exists();
    if (!source.state.scheduler.isNone() && !staysInEngine && !hasFileNamed(output, scheduler))
        builder.appendArchive(builder.addFile(scheduler), source.state.scheduler);
    if (!isOfDeepSpeed(output.format) && source.trainer->modelNumber == 0 && !hasFileNamed(output, scalerFile))
        addScaler(builder);
}

} // namespace shardscope
