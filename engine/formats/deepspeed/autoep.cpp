#include "engine/formats/deepspeed/autoep.h"

#include "engine/edits/arithmetic.h"
#include "engine/models/model.h"
#include "engine/support/text.h"

namespace shardscope::deepspeed {
namespace {

/// Each pair is the start of a key in AutoEP's module and in transformers'. Only Qwen has the last two.
constexpr std::array<std::pair<std::string_view, std::string_view>, 4> renamedKeys{
    {{"router.gate.", "gate."},
     {"router.e_score_correction_bias", scoreBiasKey},
     {"shared_experts.", "shared_expert."},
     {"shared_experts_gate.", "shared_expert_gate."}}};

struct Share {
    const ExpertMatrix& matrix;
    Index number;
};

std::optional<Share> shareOf(std::string_view key) {
    const std::size_t mark = std::min(key.find('#'), key.size());
    const auto* matrix = std::ranges::find(expertMatrices, key.substr(0, mark), &ExpertMatrix::key);
    if (matrix == expertMatrices.end())
        return std::nullopt;
    return Share{*matrix, mark < key.size() ? parseIndex(key.substr(mark + 1)).value_or(0) : 0};
}

class BlockJoiner {
public:
    BlockJoiner(LayoutBuilder& builder, const AutoEp& autoEp)
        : m_builder(builder), m_autoEp(autoEp), m_own(std::exchange(builder.tensors, {})),
          m_type(modelTypeOf(builder.layout)), m_places(m_own.all().size()), m_areExperts(m_own.all().size()) {}

    void run() {
        std::vector<std::vector<std::size_t>> members(m_autoEp.blocks().size());
        for (std::size_t index = 0; index < m_own.all().size(); ++index)
            if (const std::optional<AutoEp::Member> member = m_autoEp.memberOf(m_own.all()[index].name))
                members[member->block].push_back(index);
        for (std::size_t index = 0; index < m_own.all().size(); ++index) {
            const std::optional<AutoEp::Member> member = m_autoEp.memberOf(m_own.all()[index].name);
            if (!member)
                add(index, m_own.all()[index].name);
            else if (index == members[member->block].front())
                addBlock(m_autoEp.blocks()[member->block], members[member->block]);
        }
        for (ParameterGroup& group : m_builder.layout.state.groups)
            regroup(group);
        // Mixtral and Qwen3-MoE leave the same files, and list router and experts in opposite orders.
        if (m_type.empty() && !m_autoEp.gatesSharedExpert && !m_autoEp.routerAlias.empty())
            m_builder.layout.state.groupEvidence = GroupEvidence::Members;
    }

private:
    void add(std::size_t index, const std::string& name) {
        Tensor tensor = m_own.all()[index];
        if (m_builder.tensors.find(name))
            refuse("two of its tensors stand for {}", name);
        const std::vector<std::string> aliases = std::exchange(tensor.aliases, {});
        tensor.name = name;
        Tensor& added = m_builder.tensors.obtain(name, tensor.shape);
        added = std::move(tensor);
        m_places[index] = m_builder.tensors.indexOf(name);
        for (const std::string& alias : aliases)
            m_builder.tensors.addAlias(alias, added);
    }

    void addBlock(const AutoEp::Block& block, std::vector<std::size_t> members) {
        const auto keyOf = [&](std::size_t index) { return m_own.all()[index].name.substr(block.prefix.size()); };
        const bool routerComesFirst = m_autoEp.gatesSharedExpert || m_type == "mixtral" || m_type == "minimax";
        std::ranges::stable_sort(members, {}, [&](std::size_t index) {
            return shareOf(keyOf(index)) ? 1 : !keyOf(index).starts_with("router.") ? 3 : routerComesFirst ? 0 : 2;
        });
        for (const std::size_t index : members) {
            const std::string key = keyOf(index);
            if (const std::optional<Share> share = shareOf(key))
                addShare(block, index, *share);
            else
                add(index, block.prefix + m_autoEp.keyInModel(key));
            if (key == "router.gate.weight" && m_type == "deepseek_v3")
                addScoreBias(block);
        }
    }

    void addShare(const AutoEp::Block& block, std::size_t index, const Share& share) {
        const Tensor& local = m_own.all()[index];
        if (local.shape.size() != 3 || checkedMultiply(share.number + 1, local.shape[0]) > block.experts)
            refuse("{} has the shape {}, which is no share of {} experts", local.name, formatShape(local.shape),
                   block.experts);
        const Shape shape{block.experts, checkedMultiply(local.shape[1], share.matrix.parts), local.shape[2]};
        Tensor& stacked = m_builder.tensors.obtain(block.prefix + std::string(share.matrix.stacked), shape);
        std::tie(stacked.kind, stacked.group, stacked.scalars) = std::tie(local.kind, local.group, local.scalars);
        // ZeRO-3 keeps no placeholder that would tell the experts' precision, and the engine casts a block as a whole.
        if (const Tensor* router = m_own.find(block.prefix + "router.gate.weight"); router && !local.find(role::weight))
            stacked.precision = router->weightType();
        for (const Content& own : local.contents) {
            Content& content = stacked.content(own.role, own.dtype);
            if (content.dtype != own.dtype)
                refuse("{} ({}) has different types on its expert-parallel ranks", stacked.name, own.role);
            content.replicas.resize(1);
            for (Part part : own.replicas.front()) {
                Slice slice = *part.slice;
                for (Block& held : slice.blocks) {
                    held.box.offset[0] += share.number * local.shape[0];
                    held.box.offset[1] += share.matrix.part * local.shape[1];
                }
                part.slice = std::make_shared<const Slice>(std::move(slice));
                content.replicas.front().push_back(std::move(part));
            }
        }
        m_places[index] = m_builder.tensors.indexOf(stacked.name);
        m_areExperts[index] = true;
    }

    /// transformers expects the buffer, and only zeros give the logits of the run.
    void addScoreBias(const AutoEp::Block& block) {
        if (m_own.find(block.prefix + m_autoEp.keyInRun(std::string(scoreBiasKey))))
            return;
        Tensor& bias = m_builder.tensors.obtain(block.prefix + std::string(scoreBiasKey), {block.experts});
        bias.kind = TensorKind::Buffer;
        bias.contents = {zerosLike({bias, {std::string(role::weight)}}, bias.shape).content()};
    }

    /// The dense parameters keep their order, and the experts go where the model has them.
    void regroup(ParameterGroup& group) const {
        std::vector<std::size_t> dense;
        std::set<std::size_t> experts;
        for (const std::size_t member : std::exchange(group.members, {}))
            m_areExperts[member] ? void(experts.insert(m_places[member])) : dense.push_back(m_places[member]);
        auto next = experts.begin();
        for (const std::size_t member : dense) {
            for (; next != experts.end() && *next < member; ++next)
                group.members.push_back(*next);
            group.members.push_back(member);
        }
        group.members.insert(group.members.end(), next, experts.end());
    }

    LayoutBuilder& m_builder;
    const AutoEp& m_autoEp;
    TensorTable m_own;
    std::string m_type;
    /// These two are indexed like `m_own`, and a place indexes the builder's tensors.
    std::vector<std::size_t> m_places;
    std::vector<bool> m_areExperts;
};

} // namespace

void AutoEp::addBlock(std::string prefix, int experts) {
    if (!m_indices.emplace(prefix, m_blocks.size()).second)
        refuse("it lists the experts of {} twice", prefix);
    m_blocks.push_back({std::move(prefix), experts});
}

std::optional<AutoEp::Member> AutoEp::memberOf(std::string_view name) const {
    for (std::size_t end = 0;; ++end) {
        if (const auto found = m_indices.find(name.substr(0, end)); found != m_indices.end())
            return Member{found->second, std::string(name.substr(end))};
        end = name.find('.', end);
        if (end == std::string_view::npos)
            return std::nullopt;
    }
}

bool AutoEp::namesExperts(std::string_view name) const {
    const std::optional<Member> member = memberOf(name);
    return member && shareOf(member->key);
}

bool AutoEp::repeatsRouter(std::string_view name) const {
    const std::optional<Member> member = memberOf(name);
    return member && !routerAlias.empty() && member->key.starts_with(routerAlias + ".");
}

std::string AutoEp::keyInModel(const std::string& key) const {
    for (const auto& [inRun, inModel] : std::span(renamedKeys).first(gatesSharedExpert ? 4 : 2))
        if (key.starts_with(inRun))
            return std::string(inModel) + key.substr(inRun.size());
    return key;
}

std::string AutoEp::keyInRun(const std::string& key) const {
    if (key == scoreBiasKey)
        return std::string(renamedKeys[1].first);
    for (const auto& [inRun, inModel] : std::span(renamedKeys).first(gatesSharedExpert ? 4 : 2))
        if (key.starts_with(inModel))
            return std::string(inRun) + key.substr(inModel.size());
    return key;
}

std::string shareName(const std::string& name, int share) {
    return share == 0 ? name : fmt::format("{}#{}", name, share);
}

void joinAutoEp(LayoutBuilder& builder, const AutoEp& autoEp) {
    BlockJoiner(builder, autoEp).run();
}

std::string modelTypeOf(const Layout& layout) {
    if (layout.model && layout.model->config["model_type"].isString())
        return layout.model->config["model_type"].string();
    const py::Value& preset = layout.state.other["ds_config"]["expert_parallel"]["preset_model"];
    return preset.isString() ? preset.string() : "";
}

py::Value withGroupsOf(const py::Value& scheduler, std::size_t count, const std::vector<std::size_t>& origins) {
    if (origins.empty() || count == 0)
        return scheduler;
    py::Value changed = scheduler;
    for (const std::string_view key : {"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs"}) {
        if (!scheduler[key].isSequence() || scheduler[key].elements().size() != count)
            continue;
        py::List entries;
        for (const std::size_t origin : origins)
            entries.push_back(scheduler[key].elements()[std::min(origin, count - 1)]);
        changed = changed.with(key, py::makeList(std::move(entries)));
    }
    if (!scheduler["_schedulers"].isSequence())
        return changed;
    py::List chained;
    for (const py::Value& each : scheduler["_schedulers"].elements())
        chained.push_back(withGroupsOf(each, count, origins));
    return changed.with("_schedulers", py::makeList(std::move(chained)));
}

} // namespace shardscope::deepspeed
