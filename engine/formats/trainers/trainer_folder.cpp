#include "engine/formats/trainers/trainer_folder.h"

#include "engine/formats/common/state_dict.h"
#include "engine/formats/trainers/full_state.h"
#include "engine/formats/trainers/saved_models.h"
#include "engine/formats/trainers/verl_step.h"
#include "engine/support/text.h"

namespace shardscope {
namespace {

/// Each trainer writes this file last.
std::string lastFileOf(TrainerKind trainer) {
    return trainer == TrainerKind::Trainer ? std::string(trainerStateFile) : randomStateFileName(trainer, 0, 1);
}

std::string_view nameOfTrainer(TrainerKind trainer) {
    return trainer == TrainerKind::Trainer ? "the Trainer" : "Accelerate";
}

bool isStepFolder(const std::string& name) {
    return matchNumbers(name, "checkpoint-{}") || matchNumbers(name, "tmp-checkpoint-{}") ||
           matchNumbers(name, "checkpoint_{}");
}

/// A save that died early holds only the weights, and just its neighbours show that more was to come.
std::optional<TrainerKind> trainerOfNeighbours(const Location& folder) {
    int triesLeft = 8;
    for (const FolderEntry& entry : folder.parent().listIfReadable()) {
        if (!isStepFolder(entry.name))
            continue;
        for (const TrainerKind trainer : {TrainerKind::Trainer, TrainerKind::Accelerate})
            if ((folder.parent() / entry.name / lastFileOf(trainer)).exists())
                return trainer;
        if (--triesLeft == 0)
            break;
    }
    return std::nullopt;
}

class Reader {
public:
    Reader(LayoutBuilder& builder, const Listing& listing)
        : m_builder(builder), m_layout(builder.layout), m_trainer(*builder.layout.trainer), m_listing(listing) {}

    void run() {
        describe();
        const bool isFirst = m_trainer.modelNumber == 0;
        const std::string last = lastFileOf(m_trainer.kind);
        if (isFirst && !m_listing.has(last))
            return reportUnfinished(last, fmt::format("is missing, and {} writes it last", who()));
        if (m_trainer.kind == TrainerKind::Trainer)
            readProgress();
        TrainingState& state = m_layout.state;
        // Accelerate leaves counting steps to the script.
        if (!state.step && !state.groups.empty())
            state.step = state.groups.front().step;
        const std::string scheduler = schedulerFileName(m_trainer);
        if (const py::Value saved = load(scheduler); !isOfDeepSpeed(m_layout.format) || state.scheduler.isNone())
            state.scheduler = saved.isNone() && !isInTwoFolders() ? state.scheduler : saved;
        const bool hasRandomState = isFirst && checkRandomStates();
        if (!m_layout.whole())
            return;
        // Without either of these the Trainer starts a new optimizer, and says nothing.
        const bool isTrainer = m_trainer.kind == TrainerKind::Trainer;
        if (!hasOptimizer() && (isTrainer ? hasRandomState || m_listing.has(scheduler) : lacksOptimizerFor(scheduler)))
            reportUnresumable("", fmt::format("the optimizer's state is missing, although {} saved one", who()));
        else if (isTrainer && hasOptimizer() && state.scheduler.isNone())
            reportUnresumable(scheduler, scheduler + " is missing");
    }

private:
    std::string_view who() const { return nameOfTrainer(m_trainer.kind); }

    void describe() {
        const std::string_view form = m_layout.format == fsdpFullFormat ? "FSDP's full state"
                                      : isInTwoFolders()                ? "FSDP's sharded state"
                                                                        : std::string_view(m_layout.flavour);
        m_layout.flavour = fmt::format("{}{}saved by {}", form, form.empty() ? "" : ", ", who());
    }

    bool isInTwoFolders() const {
        return m_layout.format == "dcp" && m_listing.folders.contains("pytorch_model_fsdp_0");
    }

    /// Our own metadata repeats the groups in the model's folder.
    bool hasOptimizer() const {
        return !m_layout.state.groups.empty() &&
               (!isInTwoFolders() || std::ranges::any_of(m_layout.files, &File::onlyForResuming));
    }

    /// There is no scheduler without an optimizer.
    bool lacksOptimizerFor(const std::string& scheduler) const {
        return m_listing.has(scheduler) && !isOfDeepSpeed(m_layout.format) &&
               !m_listing.has(nameForModel("optimizer.bin", m_trainer.modelNumber));
    }

    void reportUnfinished(const std::string& file, const std::string& fault) {
        m_builder.report({.code = std::string(finding::unfinishedSave),
                          .message = fmt::format("the save did not finish: {} {}", file, fault),
                          .advice = "Use an earlier checkpoint, which `shardscope latest` finds. With --allow-loss, "
                                    "what was saved still converts.",
                          .file = file});
    }

    void reportUnresumable(const std::string& file, const std::string& fault) {
        m_builder.report({.code = std::string(finding::missingResumeState),
                          .message = fmt::format("{} cannot resume where it stopped: {}", who(), fault),
                          .advice = "Restore it, or use an earlier checkpoint. `merge` still exports the weights, and "
                                    "with --allow-loss `reshape` converts what is there.",
                          .file = file});
    }

    /// Returns None if the file is absent or damaged.
    py::Value load(const std::string& name) try {
        if (!m_listing.has(name))
            return {};
        return readTorchFile(ByteSource(*m_listing.files.at(name).open())).root;
    } catch (const Error& error) {
        reportUnresumable(name, fmt::format("{} is damaged: {}", name, error.what()));
        return {};
    }

    void readProgress() try {
        m_trainer.progress = parseJson(m_listing.files.find(trainerStateFile)->second.readText(), "the text");
        const auto step = fromJson<std::optional<Index>>(m_trainer.progress["global_step"]);
        std::optional<Index>& saved = m_layout.state.step;
        if (step && saved && step != saved)
            m_builder.report(
                {.severity = Severity::Warning,
                 .code = "step_mismatch",
                 .message = fmt::format("{} is at step {} and the shards at step {}", trainerStateFile, *step, *saved),
                 .advice = "The two count differently when an epoch ends within a step. Otherwise the files are of "
                           "two saves."});
        saved = saved ? saved : step;
    } catch (const Error& error) {
        reportUnfinished(std::string(trainerStateFile), fmt::format("is damaged: {}", error.what()));
    }

    /// People delete all of these on purpose, but only a rank that died leaves a gap. Returns whether there are any.
    bool checkRandomStates() {
        std::set<int> saved;
        for (const auto& [name, path] : m_listing.files) {
            if (const std::optional<int> rank = randomStateRankOf(name)) {
                saved.insert(*rank);
                load(name);
            }
        }
        if (saved.empty())
            return false;
        const int ranks = std::max(m_layout.topology.ranks(), *saved.rbegin() + 1);
        // Nothing else in such a folder shows how many ranks there were.
        if (isFullState(m_layout.format))
            m_layout.topology.dp = ranks;
        std::vector<std::string> missing;
        for (int rank = 0; rank < ranks; ++rank)
            if (!saved.contains(rank))
                missing.push_back(randomStateFileName(m_trainer.kind, rank, ranks));
        if (!missing.empty())
            reportUnresumable(missing.front(),
                              fmt::format("the random state of {} is missing ({})",
                                          counted(std::ssize(missing), "rank"), joinFirst(missing, 3)));
        return true;
    }

    LayoutBuilder& m_builder;
    Layout& m_layout;
    TrainerFolder& m_trainer;
    const Listing& m_listing;
};

} // namespace

std::optional<TrainerKind> trainerOf(const Listing& listing) {
    if (isVerlStep(listing))
        return TrainerKind::Verl;
    // An output folder holds the final model and a trainer_state.json beside its checkpoints.
    if (std::ranges::any_of(listing.folders, isStepFolder))
        return std::nullopt;
    if (listing.has(trainerStateFile))
        return TrainerKind::Trainer;
    for (const auto& [name, path] : listing.files)
        if (randomStateRankOf(name))
            return name.ends_with(".pth") ? TrainerKind::Trainer : TrainerKind::Accelerate;
    if (listing.has(schedulerFileName({.kind = TrainerKind::Accelerate})))
        return TrainerKind::Accelerate;
    const Location folder = listing.folder.resolved();
    if (!isStepFolder(folder.name()))
        return std::nullopt;
    return listing.has("training_args.bin") ? TrainerKind::Trainer : trainerOfNeighbours(folder);
}

void readTrainerFolder(LayoutBuilder& builder, const Listing& listing) {
    if (builder.layout.trainer->kind == TrainerKind::Verl)
        return readVerlStep(builder, listing);
    Reader(builder, listing).run();
}

std::optional<int> randomStateRankOf(std::string_view name) {
    if (name == "rng_state.pth")
        return 0;
    for (const std::string_view pattern : {"rng_state_{}.pth", "random_states_{}.pkl"})
        if (const auto numbers = matchNumbers(name, pattern); numbers && numbers->front() < maxRanks)
            return numbers->front();
    return std::nullopt;
}

std::string randomStateFileName(TrainerKind trainer, int rank, int ranks) {
    if (trainer == TrainerKind::Accelerate)
        return fmt::format("random_states_{}.pkl", rank);
    return ranks == 1 ? "rng_state.pth" : fmt::format("rng_state_{}.pth", rank);
}

std::string schedulerFileName(const TrainerFolder& trainer) {
    return trainer.kind == TrainerKind::Trainer ? "scheduler.pt" : nameForModel("scheduler.bin", trainer.modelNumber);
}

void dropSchedulerFile(Layout& layout) {
    if (layout.trainer)
        std::erase_if(layout.companions,
                      [&](const Companion& file) { return file.name == schedulerFileName(*layout.trainer); });
}

bool isOfHuggingFace(const Layout& layout) {
    return layout.trainer &&
           (layout.trainer->kind == TrainerKind::Trainer || layout.trainer->kind == TrainerKind::Accelerate);
}

bool isOfDeepSpeed(std::string_view format) {
    return format == "deepspeed" || format == "universal";
}

} // namespace shardscope
