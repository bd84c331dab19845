// This reads the weights in training precision: the model file's `module`, ZeRO-3's frozen fragments, and experts.

#include "engine/containers/safetensors_file.h"
#include "engine/formats/deepspeed/reader/reading.h"
#include "engine/support/text.h"

#include <unordered_set>

namespace shardscope::deepspeed {
namespace {

NamedShapes shapesIn(const py::Value& dict) {
    NamedShapes shapes;
    for (const auto& [name, shape] : dict.isNone() ? py::Items() : dict.items())
        shapes.emplace_back(name.string(), shape.shape());
    return shapes;
}

using Names = std::unordered_set<std::string>;

/// Maps aliases to stored names. Only global rank 0 records them, and names are the same on the other tensor ranks.
std::unordered_map<std::string, std::string> recordedTies(const Reading& reading,
                                                          const std::unordered_map<std::string, Shape>& parameters) {
    std::unordered_map<std::string, std::string> ties;
    const py::Value& shared = reading.ranks.front().root["shared_params"];
    const auto add = [&](const std::string& alias, const std::string& stored) {
        if (!parameters.contains(alias))
            ties.emplace(alias, stored);
        else if (!parameters.contains(stored))
            ties.emplace(stored, alias);
    };
    if (shared.isMapping())
        for (const auto& [alias, stored] : shared.items())
            add(alias.string(), stored.string());
    return ties;
}

/// Returns the entry of this name in each rank's dict. The ranks list their entries in the same order.
std::vector<const py::Value*> entriesOfAllRanks(const Reading& reading, const ModelRank& rank, std::string_view dict,
                                                std::size_t position, const std::string& name) {
    std::vector<const py::Value*> entries(rank.files.size());
    for (std::size_t dp = 0; dp < rank.files.size(); ++dp) {
        reading.blaming(rank.files[dp], [&] {
            const py::Value& saved = rank.roots[dp].at(dict);
            const bool inPlace = position < saved.items().size() && saved.items()[position].first.string() == name;
            const py::Value& entry = inPlace ? saved.items()[position].second : saved.at(name);
            entry.tensor();
            entries[dp] = &entry;
        });
    }
    return entries;
}

/// ZeRO++ keeps frozen parameters as int8 codes, and saves them without their scales.
Names quantizedParametersOf(const ModelRank& rank) {
    Names names;
    if (const py::Value& fragments = rank.root["frozen_param_fragments"]; fragments.isMapping())
        for (const auto& [name, fragment] : fragments.items())
            if (fragment.isTensor() && fragment.tensor().dtype == DType::I8)
                names.insert(name.string());
    if (!names.empty())
        for (const auto& [name, value] : rank.module)
            if (value.isTensor() && !isFloating(value.tensor().dtype))
                names.erase(name);
    return names;
}

void reportQuantized(Reading& reading, const Names& quantized) {
    std::vector<std::string> names(quantized.begin(), quantized.end());
    std::ranges::sort(names, naturalLess);
    reading.details->lacksFrozen = true;
    reading.builder.report(
        {.severity = Severity::Warning,
         .code = std::string(finding::unreadWeights),
         .message = fmt::format("the frozen {}, which ZeRO++ saved as int8 codes without their scales; `merge "
                                "--trainable-only` writes the trained part",
                                joinFirst(names)),
         .advice = "Take them from the base model.",
         .tensors = names});
}

void readFrozenFragments(Reading& reading, ModelRank& rank, const Names& quantized) {
    LayoutBuilder& builder = reading.builder;
    const NamedShapes frozen = shapesIn(rank.root["frozen_param_shapes"]);
    if (!frozen.empty() && std::ssize(rank.files) != reading.topology().dp)
        refuse("the model files of the other ranks, which hold the rest of the frozen parameters, are missing");
    for (std::size_t position = 0; position < frozen.size(); ++position) {
        const auto& [name, shape] = frozen[position];
        if (quantized.contains(name))
            continue;
        const std::vector<const py::Value*> fragments =
            entriesOfAllRanks(reading, rank, "frozen_param_fragments", position, name);
        Tensor& tensor = rank.table.obtain(name, shape);
        const auto first =
            std::ranges::find_if(fragments, [](const py::Value* fragment) { return fragment != nullptr; });
        const DType dtype = first == fragments.end() ? tensor.weightType() : (*first)->tensor().dtype;
        const Index share = ceilDiv(elementsOf(shape), std::ssize(fragments));
        auto shards = std::make_shared<Shards>();
        for (std::size_t dp = 0; dp < fragments.size(); ++dp) {
            reading.blaming(rank.files[dp], [&] {
                const py::TensorView& view = fragments[dp]->tensor();
                if (view.dtype != dtype || elementsOf(view.shape) != share || !view.contiguous())
                    refuse("its fragment of {} has {} elements, not {}", name, elementsOf(view.shape), share);
            });
            shards->push_back(fragments[dp] ? builder.addressOf(rank.files[dp], fragments[dp]->tensor())
                                            : Address{rank.files[dp]});
            builder.markPadded(shards->back());
        }
        tensor.precision.reset();
        addFull(tensor, role::weight, dtype, Placement::splitEvenly(elementsOf(shape), std::move(shards), 0));
    }
}

/// Every rank saves its own buffers, and running statistics may differ between them.
void addBufferOfAllRanks(Reading& reading, ModelRank& rank, std::size_t position, const std::string& name,
                         const py::TensorView& first) {
    Tensor& tensor = rank.table.obtain(name, first.shape);
    const std::vector<const py::Value*> copies = entriesOfAllRanks(reading, rank, "module", position, name);
    for (std::size_t dp = 0; dp < copies.size(); ++dp)
        if (!copies[dp] || (copies[dp]->tensor().shape == first.shape && copies[dp]->tensor().dtype == first.dtype))
            addFull(tensor, role::weight, first.dtype,
                    reading.builder.placementOf(rank.files[dp], copies[dp] ? copies[dp]->tensor() : first));
    tensor.content(role::weight, first.dtype).combine = Combine::First;
}

void readPlaceholders(Reading& reading, ModelRank& rank, const std::unordered_map<std::string, Shape>& parameters,
                      const Names& buffers, const std::unordered_map<std::string, std::string>& ties,
                      const Names& quantized) {
    std::vector<std::string> unexplained;
    NamedValues others;
    for (std::size_t position = 0; position < rank.module.size(); ++position) {
        const auto& [name, value] = rank.module[position];
        if (ties.contains(name) || quantized.contains(name))
            continue;
        if (!value.isTensor())
            others.emplace_back(name, value);
        else if (const auto parameter = parameters.find(name); parameter != parameters.end()) {
            rank.table.obtain(name, parameter->second).precision = value.tensor().dtype;
            // Small parameters stay gathered, and are saved beside their masters.
            if (elementsOf(value.tensor().shape) > 1)
                reading.builder.markDuplicates(rank.file, value);
        } else if (buffers.contains(name) || elementsOf(value.tensor().shape) > 1)
            addBufferOfAllRanks(reading, rank, position, name, value.tensor());
        else
            unexplained.push_back(name);
    }
    addWeights(reading.builder, rank.table, rank.file, others);
    readFrozenFragments(reading, rank, quantized);
    if (!quantized.empty() && rank.tp == 0)
        reportQuantized(reading, quantized);
    if (!unexplained.empty() && rank.tp == 0 && !recordsExclusion(reading) &&
        reading.builder.isIntact(reading.ranks.front().files.front()))
        reading.builder.report(
            {.severity = Severity::Warning,
             .code = std::string(finding::unreadWeights),
             .message = fmt::format("no shard holds {}: frozen or tied parameters that this save does not record",
                                    joinFirst(unexplained)),
             .advice = "Take them from the base model, or from the parameters that they are tied to.",
             .tensors = unexplained});
}

void readExpertFile(Reading& reading, ModelRank& rank, const std::string& name, int expert, NamedValues& sibling) {
    const FileId file = reading.builder.expect(name, reading.globalRank(rank));
    const py::Value root = reading.builder.loadTorch(file);
    reading.blaming(file, [&] { sibling = flattenStateDict(root); });
    for (auto& [key, value] : sibling) {
        const std::optional<ExpertName> parsed = expertNameOf(key);
        reading.blaming(file, [&, &key = key] {
            if (!parsed || parsed->number != expert)
                refuse("it holds {}, which is not of expert {}", key, expert);
        });
        key = parsed ? parsed->with(expert) : key;
    }
    reading.blaming(file, [&] { addWeights(reading.builder, rank.table, file, sibling); }, true);
}

/// Between two synchronisations, each rank of 0/1 Adam has weights of its own, and the model file has rank 0's. A side
/// file lists its tensors' CRCs, so the headers tell whether the ranks have drifted apart. The masters' own CRCs would
/// not: a synchronisation leaves rounding errors.
class LocalMasters {
public:
    void add(const Metadata& metadata) {
        const auto listed = std::ranges::find(metadata, "crc32", &Metadata::value_type::first);
        const Json checksums = listed == metadata.end() ? Json::Array() : parseJson(listed->second, "its checksums");
        for (const Json& pair : checksums.array()) {
            if (pair.array().size() != 2 || !pair.array()[0].string().starts_with(prefix))
                continue;
            const std::string name = pair.array()[0].string().substr(prefix.size());
            if (m_first.try_emplace(name, pair.array()[1].integer()).first->second != pair.array()[1].integer())
                m_differing.insert(name);
        }
    }

    void report(LayoutBuilder& builder) const {
        if (!m_differing.empty())
            builder.report(
                {.severity = Severity::Warning,
                 .code = std::string(finding::unreadWeights),
                 .message = fmt::format("the other ranks' own masters and momentum of {}: 0/1 Adam saved between two "
                                        "synchronisations, and only rank 0's convert",
                                        counted(std::ssize(m_differing), "tensor")),
                 .advice = "`train --resume` keeps them. To convert, use a checkpoint of a step that synchronises.",
                 .file = sideFileName(0),
                 .tensors = {m_differing.begin(), m_differing.end()}});
    }

private:
    static constexpr std::string_view prefix = "momentum_accumulator.";
    std::unordered_map<std::string, Index> m_first;
    std::set<std::string> m_differing;
};

} // namespace

const std::vector<NamedShapes>& parameterShapesOf(const ModelRank& rank) {
    if (rank.parameterShapes)
        return *rank.parameterShapes;
    const py::Value& saved =
        rank.root["param_shapes"].isNone() ? rank.optimizer["param_shapes"] : rank.root["param_shapes"];
    std::vector<NamedShapes> groups;
    for (const py::Value& group : saved.isNone() ? py::List() : saved.isMapping() ? py::List{saved} : saved.elements())
        groups.push_back(shapesIn(group));
    return rank.parameterShapes.emplace(std::move(groups));
}

void readModule(Reading& reading, ModelRank& rank) {
    if (!rank.root["module"].truth())
        return;
    const py::Value& module = rank.root["module"];
    rank.module = flattenStateDict(module);
    if (const std::optional<AutoEp>& autoEp = reading.details->autoEp)
        std::erase_if(rank.module, [&](const auto& entry) { return autoEp->repeatsRouter(entry.first); });
    if (module.kind() == py::Kind::Object && reading.topology().pp == 1)
        reading.details->moduleAttributes = module.node()->call->state;
    if (!reading.stage3 && !reading.ranks.front().root["shared_params"].truth())
        return addWeights(reading.builder, rank.table, rank.file, rank.module);
    std::unordered_map<std::string, Shape> parameters;
    for (const NamedShapes& group : parameterShapesOf(rank))
        parameters.insert(group.begin(), group.end());
    for (const auto& frozen : shapesIn(rank.root["frozen_param_shapes"]))
        parameters.insert(frozen);
    Names buffers;
    if (rank.root["buffer_names"].isSequence())
        for (const py::Value& name : rank.root["buffer_names"].elements())
            buffers.insert(name.string());

    std::unordered_map<std::string, std::string> ties = recordedTies(reading, parameters);
    std::unordered_map<std::string_view, const py::Value*> entries;
    if (!ties.empty())
        for (const auto& [name, value] : rank.module)
            entries.emplace(name, &value);
    // DeepSpeed finds ties by address, which all tensors without elements share.
    std::erase_if(ties, [&](const auto& tie) {
        const auto alias = entries.find(tie.first);
        const auto stored = entries.find(tie.second);
        return alias == entries.end() || stored == entries.end() || !alias->second->isTensor() ||
               !stored->second->isTensor() || alias->second->tensor().shape != stored->second->tensor().shape;
    });
    if (reading.stage3) {
        Names quantized = quantizedParametersOf(rank);
        for (const auto& [alias, stored] : ties)
            if (quantized.contains(stored))
                quantized.insert(alias);
        std::erase_if(ties, [&](const auto& tie) { return quantized.contains(tie.first); });
        readPlaceholders(reading, rank, parameters, buffers, ties, quantized);
    } else {
        NamedValues stored = rank.module;
        std::erase_if(stored, [&](const auto& entry) { return ties.contains(entry.first); });
        addWeights(reading.builder, rank.table, rank.file, stored);
    }
    for (const auto& [name, value] : rank.module) {
        if (const auto tie = ties.find(name); tie != ties.end()) {
            const Tensor* stored = rank.table.find(tie->second);
            if (!stored)
                refuse("{} is tied to {}, which it does not hold", name, tie->second);
            rank.table.addAlias(name, *stored);
        }
    }
}

void readExperts(Reading& reading) {
    const Inventory& inventory = reading.inventory;
    const int tp = reading.topology().tp;
    std::map<std::vector<int>, int> holders;
    for (const std::vector<int>& at : inventory.experts)
        ++holders[{at[0], at[1], at[2] / tp}];
    const bool spans = tp > 1 && !holders.empty() && holders.size() == inventory.experts.size();
    reading.details->expertsSpanTensorRanks = spans;
    if (reading.universal && holders.empty())
        return;
    for (ModelRank& rank : reading.ranks) {
        const py::Value& counts = rank.root["num_experts"];
        const py::List layers = counts.isSequence() ? counts.elements()
                                : counts.truth()    ? py::List{counts}
                                                    : py::List();
        const int model = rank.pp * tp + rank.tp;
        for (int layer = 0; layer < std::ssize(layers); ++layer) {
            reading.builder.checkPlausible(
                checkedAdd(std::ssize(reading.builder.layout.files), layers[layer].integer()));
            NamedValues sibling;
            for (int expert = 0; expert < layers[layer].integer(); ++expert) {
                const bool isElsewhere = holders.contains({layer, expert, rank.pp}) || rank.tp > 0;
                if (!spans || inventory.experts.contains({layer, expert, model}) || !isElsewhere)
                    readExpertFile(
                        reading, rank,
                        expertFileName(counts.isSequence() ? std::optional(layer) : std::nullopt, expert, model),
                        expert, sibling);
            }
        }
    }
}

void readSideFiles(Reading& reading) {
    if (reading.inventory.sideFiles.empty())
        return;
    LayoutBuilder& builder = reading.builder;
    std::map<std::string, std::vector<FlatVector>> byName;
    LocalMasters localMasters;
    for (int rank = 0; rank < reading.topology().ranks(); ++rank) {
        const FileId file = builder.expect(sideFileName(rank), rank);
        builder.parse(file, [&](const ByteSource& source) {
            SafetensorsFile read = readSafetensors(source);
            builder.layout.files[file].records = std::move(read.records);
            localMasters.add(read.metadata);
            for (std::int32_t record = 0; record < std::ssize(read.entries); ++record) {
                const SafetensorsEntry& entry = read.entries[record];
                // LocalMasters reports these if they hold anything that the shards do not.
                if (entry.name.starts_with("local_") || entry.name.starts_with("momentum_accumulator."))
                    builder.layout.files[file].records[record].slack = Record::Slack::Duplicate;
                byName[entry.name].push_back(
                    {entry.name.substr(0, entry.name.find('.')), entry.dtype, elementsOf(entry.shape), {file, record}});
            }
        });
    }
    localMasters.report(builder);
    for (const auto& [name, vectors] : byName) {
        const FlatVector& first = vectors.front();
        Tensor* tensor = role::isCompressionState(first.role) && name.size() > first.role.size()
                             ? builder.tensors.find(name.substr(first.role.size() + 1))
                             : nullptr;
        if (!tensor || std::ranges::count(vectors, first.dtype, &FlatVector::dtype) != std::ssize(vectors))
            continue;
        const Index count = elementsOf(tensor->shape);
        const bool areCopies = first.role != role::serverError &&
                               std::ranges::all_of(vectors, [&](const FlatVector& v) { return v.count >= count; });
        std::vector<Piece> pieces;
        Index end = 0;
        for (const FlatVector& vector : vectors) {
            const Index begin = areCopies ? 0 : end;
            end = checkedAdd(begin, vector.count);
            pieces.push_back({intersect(Range{begin, end}, Range{0, count}), vector.address});
            builder.markPadded(vector.address);
        }
        if (end < count)
            continue;
        std::erase_if(tensor->contents, [&](const Content& content) { return content.role == first.role; });
        for (std::size_t copy = 0; copy < (areCopies ? pieces.size() : 1); ++copy)
            addFull(*tensor, first.role, first.dtype,
                    Placement::listed(areCopies ? std::vector{pieces[copy]} : pieces));
        tensor->contents.back().combine = Combine::First;
    }
}

} // namespace shardscope::deepspeed
