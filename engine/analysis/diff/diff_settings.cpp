// This part of `diff` compares everything but the model's tensors and their moments.

#include "engine/analysis/diff/diff.h"
#include "engine/formats/common/state_dict.h"
#include "engine/layout/layout_index.h"
#include "engine/support/text.h"

#include <map>
#include <set>

namespace shardscope {
namespace {

/// These keys describe how the run was laid out, and a reshape rewrites them.
const std::vector<std::string_view> setupKeys{"ds_config", "args", "universal_checkpoint_info", "checkpoint_info",
                                              "shardscope_rules"};

/// Maps a group of A and a group of B to the names of the tensors that are in both.
using GroupPairs = std::map<std::pair<int, int>, std::vector<std::string>>;

GroupPairs pairGroups(const Layout& a, const Layout& b) {
    GroupPairs pairs;
    const TensorsByName inB(b);
    for (const Tensor& tensor : a.tensors)
        if (const Tensor* other = inB.find(tensor.name); other && tensor.group && other->group)
            pairs[{*tensor.group, *other->group}].push_back(tensor.name);
    if (pairs.empty() && a.state.groups.size() == b.state.groups.size())
        for (int group = 0; group < std::ssize(a.state.groups); ++group)
            pairs[{group, group}];
    return pairs;
}

py::Value hyperparametersOf(const ParameterGroup& group) {
    // These say how a group was laid out, not how it is trained.
    return group.hyperparameters.without({"params", "param_names", "name", "moe", "step"});
}

/// Leaves out the keys that only repeat the step, which some formats add.
py::Value ownKeysOf(const TrainingState& state) {
    std::vector<std::string_view> left = setupKeys;
    for (const std::string_view key : stepKeys)
        if (const py::Value& value = state.other[key]; value.kind() == py::Kind::Int && value.integer() == state.step)
            left.push_back(key);
    return state.other.without(left);
}

/// An export holds weights for publishing, and no training state on purpose.
bool isExport(const Layout& layout) {
    return (layout.format == "safetensors" || layout.format == "huggingface") && layout.state.other.items().empty();
}

class StateComparer {
public:
    StateComparer(const Layout& a, const Layout& b, DiffReply& reply, Task& task)
        : m_a(a), m_b(b), m_reply(reply), m_task(task), m_sameFormat(a.format == b.format) {}

    void compareModuleExtras(bool countOneSided) {
        compare(py::makeDict(m_a.state.moduleExtras), py::makeDict(m_b.state.moduleExtras), "",
                countOneSided && m_sameFormat);
    }

    void compareSteps() {
        const TrainingState& a = m_a.state;
        const TrainingState& b = m_b.state;
        if (a.step.has_value() != b.step.has_value())
            m_reply.notes.push_back(fmt::format("only {} records a step", a.step ? "A" : "B"));
        else if (a.step != b.step)
            add({"step", "", *a.step, *b.step});
    }

    void compareGroups() {
        for (const auto& [groups, names] : pairGroups(m_a, m_b)) {
            const ParameterGroup& a = m_a.state.groups.at(groups.first);
            const ParameterGroup& b = m_b.state.groups.at(groups.second);
            const std::string scope = names.empty() ? fmt::format("group {}", groups.first) : joinFirst(names, 2);
            // Each implementation of an optimizer records other defaults.
            compare(hyperparametersOf(a), hyperparametersOf(b), "", false, scope);
            if (a.step && b.step && a.step != b.step) {
                add({"optimizer step", scope, *a.step, *b.step});
                m_stepsDiffer = true;
            }
        }
        if (m_a.state.groups.empty() != m_b.state.groups.empty())
            m_reply.notes.push_back(
                fmt::format("only {} records hyperparameters", m_a.state.groups.empty() ? "B" : "A"));
    }

    void compareScalarsOfParameters() {
        // The sizes follow the number of ranks, and a group's step need not be repeated for each of its members.
        std::vector<std::string_view> left{"tensor_size", "corrected_tensor_size", "server_chunk_size"};
        if (m_stepsDiffer)
            left.emplace_back("step");
        const TensorsByName inB(m_b);
        for (const Tensor& tensor : m_a.tensors) {
            const Tensor* other = tensor.scalars.isMapping() ? inB.find(tensor.name) : nullptr;
            if (other && other->scalars.isMapping())
                compare(tensor.scalars.without(left), other->scalars.without(left), "optimizer", false, tensor.name);
        }
    }

    void compareOtherState() {
        const TrainingState& a = m_a.state;
        const TrainingState& b = m_b.state;
        if (a.lossScale && b.lossScale)
            compare(*a.lossScale, *b.lossScale, "loss scale", false);
        if (!a.lossScaler.isNone() && !b.lossScaler.isNone())
            for (const char* key : {"cur_iter", "last_overflow_iter", "cur_hysteresis", "delayed_shift", "min_scale",
                                    "scale_factor", "scale_window"})
                if (a.lossScaler.find(key) && b.lossScaler.find(key))
                    compare(a.lossScaler[key], b.lossScaler[key], fmt::format("loss_scaler.{}", key), false);
        const auto under = [](std::string_view key, const py::Value& value) {
            return value.isNone() ? py::makeDict() : py::makeDict({{std::string(key), value}});
        };
        const bool countOneSided = m_sameFormat && !isExport(m_a) && !isExport(m_b);
        compare(under("lr_scheduler", a.scheduler), under("lr_scheduler", b.scheduler), "", countOneSided);
        compare(ownKeysOf(a), ownKeysOf(b), "", countOneSided);
        if (m_a.trainer && m_b.trainer)
            compare(py::fromJson(m_a.trainer->progress), py::fromJson(m_b.trainer->progress), "trainer_state", true);
        for (const std::string_view key : setupKeys)
            compareSetup(under(key, a.other[key]), under(key, b.other[key]));
    }

    void finish() {
        if (m_unlisted > 0)
            m_reply.notes.push_back(fmt::format("{} more values of the state differ", formatCount(m_unlisted)));
        if (!m_oneSided.empty())
            m_reply.notes.push_back("state that only one side records: " +
                                    joinFirst({m_oneSided.begin(), m_oneSided.end()}, 12));
        if (!m_ofLayout.empty())
            m_reply.notes.push_back("settings that differ with the layout: " + joinFirst(m_ofLayout, 12));
    }

private:
    void compare(const py::Value& a, const py::Value& b, const std::string& path, bool countOneSided,
                 const std::string& scope = {}) {
        for (const ValueDifference& found : comparePickled(a, b, path, m_task))
            record(found, countOneSided, scope);
    }

    /// Only what follows the ranks and the stage is excused, and a reshape may add keys.
    void compareSetup(const py::Value& a, const py::Value& b) {
        const bool sameLayout = m_sameFormat && m_a.topology == m_b.topology;
        for (const ValueDifference& found : comparePickled(a, b, "", m_task)) {
            const auto has = [&](std::string_view word) { return found.path.find(word) != std::string::npos; };
            const bool isRewritten = found.path.ends_with("zero_optimization.stage") || has("sub_group_size") ||
                                     has("elastic_checkpoint") || has("parallel_size") || has("world_size") ||
                                     has("checkpoint_info") || has("padded_vocab_size") || has("shardscope_rules") ||
                                     has("mics_") || has("zero_hpz") || has("expert_parallel") || has("tp_size") ||
                                     has("args.no_save_") || has("ckpt") || has("pipeline") || has("weight_shards");
            const bool followsLayout =
                isRewritten || (!sameLayout && (has("zero_optimization") || has("batch_size") || has("accumulation")));
            if (followsLayout && !found.oneSided())
                m_ofLayout.push_back(found.path);
            else
                record(found, sameLayout && !followsLayout, {});
        }
    }

    void record(const ValueDifference& found, bool countOneSided, const std::string& scope) {
        if (found.oneSided() && !countOneSided)
            m_oneSided.insert(fmt::format("{} ({})", found.path, found.a ? "A" : "B"));
        else
            add({found.path, scope, found.a.value_or("<absent>"), found.b.value_or("<absent>")});
    }

    void add(SettingDifference difference) {
        constexpr std::size_t mostListed = 10'000;
        if (m_reply.settings.size() < mostListed)
            m_reply.settings.push_back(std::move(difference));
        else
            ++m_unlisted;
    }

    const Layout& m_a;
    const Layout& m_b;
    DiffReply& m_reply;
    Task& m_task;
    /// With equal formats, a key that one side lacks cannot have been dropped by its format.
    bool m_sameFormat;
    bool m_stepsDiffer = false;
    std::set<std::string> m_oneSided;
    std::vector<std::string> m_ofLayout;
    Index m_unlisted = 0;
};

} // namespace

void compareSettings(const Layout& a, const Layout& b, bool weightsOnly, DiffReply& reply, Task& task) {
    StateComparer comparer(a, b, reply, task);
    if (!weightsOnly) {
        comparer.compareSteps();
        comparer.compareGroups();
        comparer.compareScalarsOfParameters();
        comparer.compareOtherState();
    }
    comparer.compareModuleExtras(!weightsOnly);
    comparer.finish();
}

} // namespace shardscope
