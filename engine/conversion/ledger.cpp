#include "engine/conversion/ledger.h"

#include "engine/formats/common/stored_tensors.h"
#include "engine/formats/companions.h"
#include "engine/formats/registry.h"
#include "engine/formats/several_models.h"
#include "engine/formats/trainers/full_state.h"
#include "engine/formats/trainers/saved_models.h"
#include "engine/formats/trainers/trainer_folder.h"
#include "engine/layout/expression.h"
#include "engine/layout/replicas.h"
#include "engine/support/text.h"

#include <re2/re2.h>

#include <unordered_set>

namespace shardscope {
namespace {

/// Readers take a record of up to this size, such as a step, as a number.
constexpr Index counterBytes = 8;

class Ledger {
public:
    Ledger(TargetBuilder& builder, bool keepsOptimizer)
        : m_builder(builder), m_source(builder.source), m_dropped(builder.target.dropped),
          m_keepsOptimizer(keepsOptimizer), m_settled(builder.copiedStorages()) {}

    void run() {
        if (!copiesEveryFile()) {
            accountForTensors();
            accountForStageCopies();
        }
        accountForFindings();
        if (!copiesEveryFile()) {
            accountForOtherState();
            accountForRecords();
        }
        accountForCompanions();
        accountForOtherModels();
    }

private:
    bool copiesEveryFile() const {
        return !m_source.files.empty() &&
               std::ranges::all_of(m_source.files, [&](const File& file) { return m_builder.copies(file.location); });
    }

    void drop(Purpose purpose, std::string what) {
        if (purpose == Purpose::Weights || (purpose == Purpose::OptimizerState && m_keepsOptimizer))
            m_dropped.push_back(std::move(what));
        else if (purpose == Purpose::Bookkeeping || (purpose == Purpose::RandomState && m_keepsOptimizer))
            m_builder.warn("the output leaves out " + what);
    }

    void drop(const std::vector<StoredTensor>& tensors, const std::string& where) {
        std::map<Purpose, std::vector<std::string>> keys;
        for (const StoredTensor& tensor : tensors)
            keys[tensor.purpose].push_back(tensor.key);
        for (const auto& [purpose, names] : keys)
            drop(purpose, fmt::format("{} {}: {}", counted(std::ssize(names), "tensor"), where, joinFirst(names, 3)));
    }

    /// Accounts for the tensors that the reader has made part of the layout.
    void accountForTensors() {
        std::unordered_map<std::string_view, const Tensor*> placed;
        for (const Tensor& tensor : m_builder.target.layout.tensors)
            placed.emplace(tensor.name, &tensor);
        Index nameless = 0;
        bool hasNamelessMasters = false;
        std::map<std::string, std::vector<std::string>> droppedByRole;
        for (const Tensor& tensor : m_source.tensors) {
            const auto found = placed.find(tensor.name);
            const Tensor* kept = found == placed.end() ? nullptr : found->second;
            if (!kept && tensor.kind == TensorKind::Nameless) {
                ++nameless;
                hasNamelessMasters |= tensor.find(role::master) != nullptr;
                continue;
            }
            if (!kept && m_builder.merge.trainableOnly && tensor.kind != TensorKind::Trainable)
                continue;
            for (const Content& content : tensor.contents) {
                const bool isWeights = content.role == role::weight || content.role == role::master;
                if (!(kept && (isWeights ? kept->bestWeights() : kept->find(content.role))) &&
                    (isWeights || m_keepsOptimizer))
                    droppedByRole[content.role].push_back(tensor.name);
            }
        }
        for (const auto& [role, names] : droppedByRole) {
            if (role::isCompressionState(role))
                m_builder.warn("the 1-bit optimizer's error buffers and masks are not kept; DeepSpeed also discards "
                               "them on loading");
            else
                m_dropped.push_back(
                    fmt::format("the {} of {}: {}", role, counted(std::ssize(names), "tensor"), joinFirst(names)));
        }
        if (nameless > 0 && (m_keepsOptimizer || hasNamelessMasters))
            m_dropped.push_back(
                fmt::format("the {} of {} that the checkpoint does not name; --names can give the names",
                            m_keepsOptimizer ? "optimizer state" : "fp32 masters", counted(nameless, "parameter")));
    }

    /// A writer keeps a stage's own copy of a tensor by naming it as the origin of a part.
    void accountForStageCopies() {
        const auto note = std::ranges::find(m_source.findings, finding::stageCopies, &Finding::code);
        if (note == m_source.findings.end())
            return;
        std::vector<std::string> dropped;
        for (const std::string& name : note->tensors) {
            const Tensor* tensor = m_source.find(name);
            const Tensor* kept = m_builder.target.layout.find(name);
            if (!kept || !kept->bestWeights())
                continue;
            const Content* values = tensor->find(kept->bestWeights()->role);
            values = values ? values : tensor->bestWeights();
            std::set<int> stages;
            for (const Replica& replica : kept->bestWeights()->replicas)
                for (const Part& part : replica)
                    stages.insert(holderOf(m_source, values->replicas.at(part.origin.value_or(0))).pp);
            if (stages.size() < stageCopiesOf(m_source, *tensor, *tensor->bestWeights()).size())
                dropped.push_back(name);
        }
        if (!dropped.empty())
            m_dropped.push_back(
                fmt::format("the later pipeline stages' own {}, which the tied layer does not tie; only "
                            "a DeepSpeed pipeline in which the same uses share a stage keeps them",
                            joinFirst(dropped)));
    }

    /// Accounts for what the reader has seen, but could not place.
    void accountForFindings() {
        for (const Finding& finding : m_source.findings) {
            // These are frozen or tied parameters, which are not asked for.
            if (finding.code == finding::unreadWeights && m_builder.merge.trainableOnly && finding.file.empty())
                continue;
            // The output records the same gap, so nothing more is dropped.
            if (std::ranges::count(m_builder.target.layout.findings, finding.message, &Finding::message) > 0)
                continue;
            if (finding.code == finding::unreadState && copiesEveryFile())
                continue;
            if (finding.code == finding::unreadState)
                drop(Purpose::OptimizerState, finding.message);
            else if (finding.code == finding::unreadWeights || finding.code == finding::missingOptimizer)
                drop(Purpose::Weights, finding.message);
            else if (finding.code != finding::missingRule &&
                     (finding.severity != Severity::Note || finding.code == finding::newerCheckpoint))
                m_builder.warn(finding.message);
        }
    }

    /// Accounts for tensors among the user's own keys, such as an average of the weights.
    void accountForOtherState() {
        std::vector<StoredTensor> dropped;
        for (const py::Value& state : {m_source.state.other, py::makeDict(m_source.state.moduleExtras)})
            for (StoredTensor& tensor : storedTensorsIn(state))
                if (tensor.storage->file && !isSettled(*tensor.storage->file, tensor.storage->offset))
                    dropped.push_back(std::move(tensor));
        for (const StoredTensor& tensor : dropped)
            m_settled.emplace(*tensor.storage->file, tensor.storage->offset);
        drop(dropped, "outside the model");
    }

    bool isSettled(const Location& path, Index offset) const { return m_settled.contains({path, offset}); }

    /// Marks, for each file, the records that hold part of a tensor of the layout.
    std::vector<std::vector<bool>> recordsInLayout() const {
        std::vector<std::vector<bool>> used;
        for (const File& file : m_source.files)
            used.emplace_back(file.records.size());
        const auto mark = [&](const Address& address) {
            if (address.record >= 0 && address.record < std::ssize(used[address.file]))
                used[address.file][address.record] = true;
        };
        std::unordered_set<const Shards*> seen;
        const auto markAll = [&](const Values& values) {
            for (const Replica& replica : values.content.replicas)
                for (const Part& part : replica)
                    if (const Shards* shards = part.placement.shards(); !shards)
                        part.placement.forEachPiece([&](const Piece& piece) { mark(piece.address); });
                    else if (seen.insert(shards).second)
                        std::ranges::for_each(*shards, mark);
        };
        for (const Tensor& tensor : m_source.tensors)
            for (const Content& content : tensor.contents)
                forEachStoredInput({tensor, content, 0}, markAll);
        return used;
    }

    /// Accounts for whatever else the files store, which no reader has looked at.
    void accountForRecords() {
        using Checksum = std::pair<Index, std::optional<std::uint32_t>>;
        const std::vector<std::vector<bool>> used = recordsInLayout();
        const auto isAccounted = [&](std::size_t id, std::size_t index) {
            const File& file = m_source.files[id];
            const Record& record = file.records[index];
            return used[id][index] || record.slack != Record::Slack::Unused || record.bytes <= counterBytes ||
                   file.status != FileStatus::Ok || file.location.empty() || isSettled(file.location, record.offset);
        };
        std::map<std::size_t, std::set<std::int32_t>> unread;
        for (std::size_t id = 0; id < m_source.files.size(); ++id)
            for (std::int32_t index = 0; index < std::ssize(m_source.files[id].records); ++index)
                if (!isAccounted(id, index))
                    unread[id].insert(index);
        if (unread.empty())
            return;
        // A record with the size and CRC of one that is accounted for is a copy, as of a key that every rank saves.
        std::set<Checksum> known;
        for (std::size_t id = 0; id < m_source.files.size(); ++id)
            for (std::size_t index = 0; index < m_source.files[id].records.size(); ++index)
                if (const Record& record = m_source.files[id].records[index]; isAccounted(id, index))
                    known.emplace(record.bytes, record.crc);
        // Thousands of ranks store the same keys, so one file of each kind is read again to name them.
        std::map<std::pair<std::string, std::set<std::int32_t>>, std::vector<const File*>> kinds;
        for (auto& [id, records] : unread) {
            const File& file = m_source.files[id];
            std::erase_if(records, [&](std::int32_t index) {
                const Record& record = file.records[index];
                return (record.crc || !file.name.ends_with(".safetensors")) &&
                       known.contains({record.bytes, record.crc});
            });
            if (!records.empty() && !std::ranges::any_of(m_source.findings, [&](const Finding& finding) {
                    return finding.code == finding::unreadWeights && finding.file == file.name;
                }))
                kinds[{withoutDigits(file.name), file.name.ends_with(".distcp") ? std::set<std::int32_t>() : records}]
                    .push_back(&file);
        }
        for (const auto& [kind, files] : kinds)
            dropRecords(files, kind.second);
    }

    void dropRecords(const std::vector<const File*>& files, const std::set<std::int32_t>& records) {
        const std::string where =
            fmt::format("in {}{}", files.front()->name,
                        files.size() > 1 ? fmt::format(" and {} like it", counted(std::ssize(files) - 1, "file")) : "");
        // DCP's reader takes all that is not the optimizer's, and its files hold many archives.
        std::optional<StoredFile> stored = records.empty() ? std::nullopt : readStoredFile(files.front()->location);
        if (!stored)
            return drop(Purpose::OptimizerState, "state that is not read, " + where);
        std::erase_if(stored->tensors,
                      [&](const StoredTensor& tensor) { return !records.contains(tensor.storage->record); });
        drop(stored->tensors, where);
    }

    static Purpose purposeOfFile(const Location& path) {
        const std::string name = path.name();
        if (namesSavedOptimizer(name) ||
            (lowerCase(name).find("optim") != std::string::npos && isCheckpointFileName(name)))
            return Purpose::OptimizerState;
        const std::optional<StoredFile> stored = readStoredFile(path);
        if (!stored)
            return isCheckpointFileName(name) ? Purpose::Weights : Purpose::Bookkeeping;
        Purpose purpose = Purpose::Bookkeeping;
        for (const StoredTensor& tensor : stored->isMerged ? std::vector<StoredTensor>() : stored->tensors)
            purpose = tensor.purpose > Purpose::RandomState ? std::max(purpose, tensor.purpose) : purpose;
        return purpose;
    }

    /// People also keep exports and logs in a checkpoint's folder, so only the names that trainers give count.
    static Purpose purposeOfFolder(const Companion& folder) {
        static const RE2 model(R"((?i)pytorch_model(_fsdp)?_\d+|(.*[^a-z])?ema([^a-z].*)?)");
        static const RE2 optimizer(R"(optimizer_\d+)");
        return RE2::FullMatch(folder.name, model)       ? Purpose::Weights
               : RE2::FullMatch(folder.name, optimizer) ? Purpose::OptimizerState
                                                        : Purpose::Bookkeeping;
    }

    /// A plain folder has its weights where the source had a copy of them.
    bool isWrittenAnew(const Companion& companion) const {
        return m_builder.target.layout.format == plainFormat && companion.name == "model.safetensors";
    }

    /// A conversion that has room for them plans each by itself.
    void accountForOtherModels() {
        if (holdsOtherModels(m_source, m_builder.target.layout.format))
            return;
        for (const auto& other : m_source.otherModels)
            m_dropped.push_back(
                fmt::format("the weights in {}, which is another model. To convert one model by itself, "
                            "name it, as in {}",
                            other->entry.name(), m_source.entry.string()));
    }

    void accountForCompanions() {
        std::vector<std::string> others;
        for (const Companion& companion : m_source.companions) {
            if (m_builder.copies(companion.location) || isWrittenAnew(companion) ||
                (companion.location.isFolder() && companion.location.listIfReadable().empty()))
                continue;
            const Purpose purpose = companion.location.isFolder() ? purposeOfFolder(companion)
                                    : isModelCopy(m_source, companion) ||
                                            isUnusableModelCopy(m_source, companion.name) ||
                                            randomStateRankOf(companion.name)
                                        ? Purpose::Bookkeeping
                                        : purposeOfFile(companion.location);
            if (purpose == Purpose::Weights || (purpose == Purpose::OptimizerState && m_keepsOptimizer))
                m_dropped.push_back(
                    fmt::format("the {} in {}, which lies beside the checkpoint and can be converted by itself",
                                purpose == Purpose::Weights ? "weights" : "optimizer state", companion.name));
            else
                others.push_back(companion.name);
        }
        if (!others.empty())
            drop(Purpose::Bookkeeping, "these files beside the source: " + joinFirst(others, 12));
    }

    TargetBuilder& m_builder;
    const Layout& m_source;
    std::vector<std::string>& m_dropped;
    bool m_keepsOptimizer;
    /// The output copies the stored tensors at these paths and offsets, or they are already named as dropped.
    std::set<std::pair<Location, Index>> m_settled;
};

} // namespace

void listWhatIsDropped(TargetBuilder& builder, bool keepsOptimizer) {
    Ledger(builder, keepsOptimizer).run();
}

} // namespace shardscope
