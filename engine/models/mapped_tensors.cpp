// Each of a trainer's tensors is made of runs of rows of transformers' parameters. The same runs serve both ways.

#include "engine/edits/rearrange.h"
#include "engine/edits/tensor_list.h"
#include "engine/models/mapping.h"
#include "engine/models/model_match.h"
#include "engine/support/text.h"

#include <re2/re2.h>

namespace shardscope {
namespace {

struct RowRun {
    /// This indexes ModelSpec::parameters.
    std::size_t parameter = 0;
    /// The run starts at these rows of the trainer's tensor, and of the parameter.
    Index ours = 0;
    Index theirs = 0;
    Index rows = 0;
};

/// One of the trainer's tensors or, if its name has the mark of an expert, one for each expert.
struct Link {
    std::string name;
    const MappedModule* module = nullptr;
    std::vector<std::size_t> parameters;
    Shape shape;
    Index experts = 0;
    std::vector<RowRun> runs;

    bool isTransposed() const { return module->transposed && shape.size() == 2; }
    Index count() const { return std::max<Index>(experts, 1); }
    std::string nameOf(const std::string& expert) const {
        return experts == 0 ? name : std::string(name).replace(name.find('@'), 1, expert);
    }
    /// Gives a position in a parameter, which has a further axis if it stacks the experts.
    Shape positionIn(Index expert, Index row) const {
        Shape position(shape.size());
        position.front() = row;
        if (experts > 0)
            position.insert(position.begin(), expert);
        return position;
    }
    Box rowsAt(Index first, Index rows) const {
        Box box = fullBox(shape);
        box.offset.front() = first;
        box.size.front() = rows;
        return box;
    }
};

void cutIntoRuns(Link& link, const ModelSpec& spec) {
    const MappedModule& module = *link.module;
    const Index groups = module.groups.empty() ? 1 : spec.settings[module.groups].integer();
    std::vector<RowRun> parts;
    Index rowsOfGroup = 0;
    for (const std::size_t parameter : link.parameters) {
        link.shape = spec.parameters[parameter].shape;
        if (link.name.find('@') != std::string::npos) {
            link.experts = link.shape.front();
            link.shape.erase(link.shape.begin());
        }
        if (module.transposed)
            std::ranges::reverse(link.shape);
        const Index rows = link.shape.front() / module.parts;
        if (groups < 1 || groups > rows || rows % groups != 0)
            refuse("{} groups cannot share the rows of {}", groups, spec.parameters[parameter].name);
        for (Index part = 0; part < module.parts; ++part)
            parts.push_back(
                {parameter, std::exchange(rowsOfGroup, rowsOfGroup + rows / groups), part * rows, rows / groups});
    }
    link.shape.front() = checkedMultiply(rowsOfGroup, groups);
    for (const RowRun& part : parts)
        for (Index group = 0; group < groups; ++group)
            link.runs.push_back(
                {part.parameter, part.ours + group * rowsOfGroup, part.theirs + group * part.rows, part.rows});
}

std::vector<Link> linksOf(const Model& model, const Family& trainer) {
    const Mapping& mapping = mappingOf(model.spec ? model.family : nullptr, trainer, model.whyUnknown);
    std::map<std::string, std::pair<const MappedModule*, std::size_t>> placeOf;
    for (const MappedModule& module : mapping.tensors)
        for (std::size_t position = 0; position < module.of.size(); ++position)
            placeOf.try_emplace(module.of[position], &module, position);
    const std::vector<ParameterSpec>& parameters = model.spec->parameters;
    std::vector<Link> links;
    std::map<std::string, std::size_t> indices;
    for (std::size_t index = 0; index < parameters.size(); ++index) {
        const std::string layer = std::to_string(parameters[index].layer);
        std::string name = parameters[index].name;
        if (const std::size_t at = name.find('.' + layer + '.'); at != std::string::npos)
            name.replace(at + 1, layer.size(), "#");
        // A mapping names either a tensor or its module.
        const std::size_t end = placeOf.contains(name) ? name.size() : name.rfind('.');
        const auto place = placeOf.find(name.substr(0, end));
        if (place == placeOf.end())
            refuse("{} has no counterpart of {}", trainer.name, parameters[index].name);
        const auto [module, position] = place->second;
        std::string own = module->name + name.substr(end);
        if (const std::size_t at = own.find('#'); at != std::string::npos)
            own.replace(at, 1, layer);
        const auto [link, isNew] = indices.try_emplace(own, links.size());
        if (isNew)
            links.push_back({own, module, std::vector(module->of.size(), index)});
        links[link->second].parameters[position] = index;
    }
    Index count = 0;
    for (Link& link : links) {
        cutIntoRuns(link, *model.spec);
        count = checkedAdd(count, checkedMultiply(link.count(), std::ssize(link.runs)));
    }
    if (count > maxTensors)
        refuse("the model has more than {} parts, which is the limit", formatCount(maxTensors));
    return links;
}

MappedTensors describeLink(const Link& link, const ModelSpec& spec, std::string name, bool isToTrainer) {
    MappedTensors mapped{.targets = {std::move(name)}};
    for (const std::size_t parameter : link.parameters)
        mapped.sources.push_back(spec.parameters[parameter].name);
    std::vector<std::string> changes;
    if (link.runs.size() > 1)
        changes.push_back(fmt::format("{}{}", isToTrainer ? "joined" : "taken apart",
                                      link.module->groups.empty() ? "" : " by query group"));
    if (link.experts > 0)
        changes.push_back(fmt::format("{} {}", counted(link.experts, "expert"), isToTrainer ? "unstacked" : "stacked"));
    if (link.isTransposed())
        changes.emplace_back("transposed");
    if (link.module->vocabulary)
        changes.emplace_back(isToTrainer ? "vocabulary padded" : "vocabulary unpadded");
    mapped.change = join(changes, ", ");
    if (!isToTrainer)
        std::swap(mapped.sources, mapped.targets);
    return mapped;
}

/// A box of a new tensor, and where it starts in one of the source's.
struct SourceBox {
    const Tensor* tensor = nullptr;
    Box box;
    Shape from;
};

/// Makes the new layout's tensors from boxes of the source's, role by role.
class Assembler {
public:
    explicit Assembler(Layout& layout) : m_layout(layout) {}

    enum class Transposing : std::uint8_t { Nothing, Sources, Result };

    Tensor& add(std::string name, const Shape& shape, const std::vector<SourceBox>& boxes, Transposing transposing) {
        const Tensor& first = *boxes.front().tensor;
        for (const SourceBox& each : boxes)
            requireAlike(first, *each.tensor, name);
        Tensor tensor{.name = std::move(name),
                      .kind = first.kind,
                      .shape = shape,
                      .group = first.group,
                      .scalars = first.scalars,
                      .precision = first.precision};
        const bool isRenamed = boxes.size() == 1 && first.shape == shape && transposing == Transposing::Nothing;
        for (const Content& content : first.contents)
            tensor.contents.push_back(isRenamed ? content : joined(content.role, shape, boxes, transposing).content());
        if (transposing == Transposing::Result)
            std::ranges::reverse(tensor.shape);
        return m_tensors.emplace_back(std::move(tensor));
    }

    /// The ledger still has to see the state that belongs to no parameter.
    void finish() {
        std::ranges::copy_if(m_layout.tensors, std::back_inserter(m_tensors),
                             [](const Tensor& tensor) { return tensor.kind == TensorKind::Nameless; });
        m_layout.tensors = std::move(m_tensors);
        for (ParameterGroup& group : m_layout.state.groups)
            group.members.clear();
        for (std::size_t position = 0; position < m_layout.tensors.size(); ++position)
            if (const std::optional<int> group = m_layout.tensors[position].group)
                m_layout.state.groups[*group].members.push_back(position);
    }

private:
    static void requireAlike(const Tensor& first, const Tensor& other, const std::string& name) {
        const auto isInOther = [&](const Content& content) {
            return other.find(content.role) && other.find(content.role)->dtype == content.dtype;
        };
        if (first.group != other.group || first.contents.size() != other.contents.size() ||
            !std::ranges::all_of(first.contents, isInOther))
            refuse("{} and {} become the one tensor {}, and differ in their type or their optimizer state", first.name,
                   other.name, name);
    }

    Operand joined(const std::string& role, const Shape& shape, const std::vector<SourceBox>& boxes,
                   Transposing transposing) {
        std::vector<MosaicTile> tiles;
        for (const SourceBox& each : boxes) {
            const Content* content = each.tensor->find(role);
            auto known = m_operands.find(content);
            if (known == m_operands.end()) {
                const Operand stored(*each.tensor, *content);
                known =
                    m_operands.emplace(content, transposing == Transposing::Sources ? permuted(stored, {1, 0}) : stored)
                        .first;
            }
            tiles.push_back({each.box, known->second, each.from});
        }
        const Operand result = mosaic(shape, std::move(tiles));
        return transposing == Transposing::Result ? permuted(result, {1, 0}) : result;
    }

    Layout& m_layout;
    std::vector<Tensor> m_tensors;
    std::unordered_map<const Content*, Operand> m_operands;
};

[[noreturn]] void refuseUnmapped(std::vector<std::string> names, const Family& family, std::string_view side) {
    std::ranges::sort(names, naturalLess);
    refuse("{} has no place in a {} model for {}: {}. --drop PATTERN leaves tensors out", side, family.name,
           counted(std::ssize(names), "tensor"), joinFirst(names));
}

void requireShape(const Tensor* tensor, const std::string& name, const Shape& shape, bool mayBePadded = false) {
    if (!tensor || !tensor->bestWeights())
        refuse("the model needs {}, and the checkpoint lacks it", name);
    Shape own = tensor->shape;
    if (mayBePadded && !own.empty())
        own.front() = std::min(own.front(), shape.front());
    if (own != shape)
        refuse("the model's config gives {} the shape {}, and the checkpoint {}", tensor->name, formatShape(shape),
               formatShape(tensor->shape));
}

void requireOnlyTheModel(const ModelMatch& match, const Layout& layout, const Family& trainer) {
    std::vector<std::string> others;
    for (const std::vector<const Tensor*>* tensors : {&match.unknown, &match.unused})
        for (const Tensor* tensor : *tensors)
            others.push_back(tensor->name);
    for (const ModelMatch::Entry& entry : match.entries) {
        if (!entry.adapter.empty())
            refuse("{} has no place for the adapter's {}; --fold-lora adds it to the weights", trainer.name,
                   entry.adapter.front()->name);
        if (!entry.tiedCopies.empty())
            refuse("the config ties {} to {}, and the checkpoint has other values for it",
                   entry.tiedCopies.front()->name, entry.name);
        if (entry.matrices.empty())
            requireShape(entry.tensor, entry.name, entry.spec->shape);
        for (const auto& [part, matrix] : entry.matrices)
            requireShape(matrix, part.name, {part.box.size[1], part.box.size[2]});
    }
    if (!others.empty())
        refuseUnmapped(others, *layout.model->family, trainer.name);
}

/// Experts that are stacked in memory may be stored one by one, and a run can then span several of their matrices.
void addBoxesOfRun(const Link& link, const RowRun& run, Index expert, const ModelMatch::Entry& entry,
                   std::vector<SourceBox>& boxes) {
    if (entry.matrices.empty())
        return boxes.push_back({entry.tensor, link.rowsAt(run.ours, run.rows), link.positionIn(expert, run.theirs)});
    const std::size_t each = entry.matrices.size() / link.count();
    for (const auto& [part, matrix] : std::span(entry.matrices).subspan(expert * each, each))
        boxes.push_back({matrix, link.rowsAt(run.ours + part.box.offset[1], part.box.size[1]), {0, 0}});
}

} // namespace

Layout mappedToTrainer(Layout layout, const Family& trainer) {
    const std::vector<Link> links = linksOf(*layout.model, trainer);
    const std::optional<ModelMatch> match = matchModel(layout);
    if (!match)
        refuse("the tensors do not have the names of a {} model", layout.model->family->name);
    requireOnlyTheModel(*match, layout, trainer);
    for (const Tensor* tensor : match->recomputed)
        for (const Content& content : tensor->contents)
            markRedundant(layout, content);
    Assembler assembler(layout);
    for (const Link& link : links) {
        for (Index expert = 0; expert < link.count(); ++expert) {
            std::vector<SourceBox> boxes;
            for (const RowRun& run : link.runs)
                addBoxesOfRun(link, run, expert, match->entries[run.parameter], boxes);
            using enum Assembler::Transposing;
            Tensor& tensor = assembler.add(link.nameOf(std::to_string(expert)), link.shape, boxes,
                                           link.isTransposed() ? Sources : Nothing);
            if (match->entries[link.parameters.front()].spec->isBuffer)
                tensor.kind = TensorKind::Buffer;
        }
        layout.mapping.push_back(describeLink(link, *layout.model->spec, link.nameOf("*"), true));
    }
    assembler.finish();
    return layout;
}

Layout mappedToTransformers(Layout layout, const Family& trainer,
                            const std::function<std::string(const std::string&)>& plainNameOf) {
    const std::vector<Link> links = linksOf(*layout.model, trainer);
    const ModelSpec& spec = *layout.model->spec;
    const RE2 recomputed(trainer.recomputed);
    std::unordered_map<std::string, const Tensor*> unmapped;
    for (const Tensor& tensor : layout.tensors) {
        if (RE2::FullMatch(tensor.name, recomputed))
            std::ranges::for_each(tensor.contents, [&](const Content& content) { markRedundant(layout, content); });
        else if (tensor.kind != TensorKind::Nameless && !unmapped.emplace(plainNameOf(tensor.name), &tensor).second)
            refuse("{} and {} name the same tensor", tensor.name, unmapped.at(plainNameOf(tensor.name))->name);
    }
    std::vector<std::vector<SourceBox>> boxes(spec.parameters.size());
    std::vector<const Link*> linkOf(spec.parameters.size());
    for (const Link& link : links) {
        std::string stored;
        for (Index expert = 0; expert < link.count(); ++expert) {
            const std::string name = link.nameOf(std::to_string(expert));
            const auto found = unmapped.extract(name);
            requireShape(found ? found.mapped() : nullptr, name, link.shape, link.module->vocabulary);
            stored = link.experts > 0 ? link.nameOf("*") : found.mapped()->name;
            for (const RowRun& run : link.runs) {
                Box box{link.positionIn(expert, run.theirs), link.rowsAt(0, run.rows).size};
                box.size.insert(box.size.begin(), box.offset.size() - box.size.size(), 1);
                boxes[run.parameter].push_back({found.mapped(), std::move(box), link.rowsAt(run.ours, 0).offset});
                linkOf[run.parameter] = &link;
            }
        }
        layout.mapping.push_back(describeLink(link, spec, std::move(stored), false));
    }
    std::vector<std::string> others;
    for (const auto& [name, tensor] : unmapped)
        others.push_back(tensor->name);
    if (!others.empty())
        refuseUnmapped(others, *layout.model->family, "transformers");
    Assembler assembler(layout);
    for (std::size_t index = 0; index < spec.parameters.size(); ++index) {
        const ParameterSpec& parameter = spec.parameters[index];
        const bool isTransposed = linkOf[index]->isTransposed();
        using enum Assembler::Transposing;
        Tensor& tensor = assembler.add(
            parameter.name, isTransposed ? Shape(parameter.shape.rbegin(), parameter.shape.rend()) : parameter.shape,
            boxes[index], isTransposed ? Result : Nothing);
        tensor.aliases = parameter.aliases;
        tensor.kind = parameter.isBuffer ? TensorKind::Buffer : tensor.kind;
    }
    assembler.finish();
    return layout;
}

} // namespace shardscope
