// A lost shard is rebuilt from what the other files prove. Whatever they do not prove is a named loss.

#include "engine/conversion/edits/moments.h"
#include "engine/edits/arithmetic.h"
#include "engine/edits/rearrange.h"
#include "engine/edits/tensor_list.h"
#include "engine/formats/deepspeed/intact_weights.h"
#include "engine/support/text.h"

namespace shardscope::editing {
namespace {

/// The boxes of a replica, by whether they can be read.
struct Survey {
    std::vector<Box> kept;
    std::vector<Box> lost;
};

using LostRecords = std::set<std::pair<FileId, std::int32_t>>;

Survey surveyOf(const Layout& layout, const LostRecords& lost, const Replica& replica) {
    Survey survey;
    for (const Part& part : replica) {
        std::vector<std::pair<Range, bool>> runs;
        part.placement.forEachPiece([&](const Piece& piece) {
            const bool isLost = deepspeed::isLostShard(layout.files[piece.address.file]) ||
                                lost.contains({piece.address.file, piece.address.record});
            if (!runs.empty() && runs.back().second == isLost && runs.back().first.end == piece.range.begin)
                runs.back().first.end = piece.range.end;
            else
                runs.emplace_back(piece.range, isLost);
        });
        for (const auto& [range, isLost] : runs)
            for (const Block& block : blocksIn(*part.slice, range))
                (isLost ? survey.lost : survey.kept).push_back(block.box);
    }
    return survey;
}

class Rebuilder {
public:
    Rebuilder(Editor& editor, const Supplier* input, LostRecords lost)
        : m_editor(editor), m_layout(editor.layout), m_input(input), m_lost(std::move(lost)) {}

    void run(const std::vector<std::string>& files) {
        // The scale of the gradients is measured on what is left, so the gaps in the moments are zeros at first.
        std::vector<std::tuple<Tensor*, Operand, Survey>> moments;
        for (Tensor& tensor : m_layout.tensors) {
            // A lost master falls back on the weight, which must be readable by then.
            std::vector<Content> contents = tensor.contents;
            std::ranges::stable_partition(contents, [](const Content& each) { return each.role == role::weight; });
            for (const Content& content : contents) {
                const std::optional<Survey> gaps = dropLostReplicas(tensor, content);
                if (!gaps)
                    continue;
                const Operand own(tensor, content);
                const bool isMoment = role::isMoment(content.role);
                fill(tensor, own, *gaps, isMoment ? zerosLike(own, tensor.shape) : spareWeightsOf(tensor, content));
                if (isMoment)
                    moments.emplace_back(&tensor, own, *gaps);
            }
        }
        const FreshMoments fresh(m_editor, {});
        for (const auto& [tensor, own, gaps] : moments)
            fill(*tensor, own, gaps, spareMomentOf(*tensor, own.content().role, fresh));
        report(joinFirst(files, 3));
    }

private:
    /// Returns the gaps of a content that has no whole replica left.
    std::optional<Survey> dropLostReplicas(Tensor& tensor, const Content& content) {
        Content whole = content;
        std::erase_if(whole.replicas,
                      [&](const Replica& replica) { return !surveyOf(m_layout, m_lost, replica).lost.empty(); });
        if (whole.replicas.size() == content.replicas.size())
            return std::nullopt;
        if (content.expression)
            refuse("{} ({}) is combined from several ranks, and one of them is lost", tensor.name, content.role);
        if (whole.replicas.empty())
            return surveyOf(m_layout, m_lost, content.replicas.front());
        markRedundant(m_layout, content);
        tensor.content(content.role, content.dtype) = std::move(whole);
        return std::nullopt;
    }

    void fill(Tensor& tensor, const Operand& own, const Survey& gaps, const Operand& spare) {
        std::vector<MosaicTile> tiles;
        for (const Box& box : gaps.kept)
            tiles.push_back({box, own, box.offset});
        const Operand typed = roundedTo(spare, own.dtype());
        for (const Box& box : gaps.lost)
            tiles.push_back({box, typed, box.offset});
        m_editor.pending().reconciled.insert(tensor.name);
        m_editor.replace(tensor, own.content().role, mosaic(tensor.shape, std::move(tiles)));
    }

    Operand spareWeightsOf(const Tensor& tensor, const Content& content) {
        if (const Content* weight = tensor.find(role::weight); weight && content.role == role::master) {
            if (bitsOf(weight->dtype) < bitsOf(content.dtype))
                m_coarse.insert(tensor.name);
            return {tensor, *weight};
        }
        if (const Content* master = tensor.find(role::master);
            master && content.role == role::weight &&
            surveyOf(m_layout, m_lost, master->replicas.empty() ? Replica() : master->replicas.front()).lost.empty())
            return {tensor, *master};
        if (!m_input)
            fail("part of {} is in no other file, and weights are never invented. Give an earlier checkpoint with "
                 "--from",
                 tensor.name);
        const Operand theirs = bestWeightsOf(m_input->counterpartOf(tensor));
        (bitsOf(theirs.dtype()) < bitsOf(content.dtype) ? m_coarse : m_taken).insert(tensor.name);
        return theirs;
    }

    Operand spareMomentOf(const Tensor& tensor, const std::string& moment, const FreshMoments& fresh) {
        const Tensor* theirs = m_input ? m_input->find(tensor.name) : nullptr;
        const bool isSupplied = theirs && theirs->shape == tensor.shape && theirs->find(moment);
        (isSupplied ? m_taken : m_reset).insert(tensor.name);
        return isSupplied ? operandOf(*theirs, moment) : fresh.of(tensor, operandOf(tensor, moment), tensor.shape);
    }

    void report(const std::string& files) const {
        const auto partOf = [](const std::set<std::string>& names) {
            return fmt::format("its part of {}", counted(std::ssize(names), "tensor"));
        };
        std::vector<std::string> ways;
        if (!m_coarse.empty())
            ways.push_back("the masters from the 16-bit weights");
        if (!m_taken.empty())
            ways.push_back(fmt::format("{} from {}", partOf(m_taken), m_input->name));
        if (!m_reset.empty()) {
            ways.push_back("the moments anew");
            m_editor.warn(fmt::format("the moments that {} held for {}, which start anew", files, partOf(m_reset)),
                          finding::unreadState);
        }
        // Whoever takes the moments from an earlier step accepts more than the loss of these bits.
        if (!m_coarse.empty())
            m_editor.warn(fmt::format("the low bits of the fp32 masters that {} held for {}", files, partOf(m_coarse)),
                          m_taken.empty() ? finding::unreadWeights : "edited");
        m_editor.tell(fmt::format("rebuild {}: {}", files, ways.empty() ? "all from other copies" : join(ways, ", ")));
    }

    Editor& m_editor;
    Layout& m_layout;
    const Supplier* m_input;
    LostRecords m_lost;
    /// These tensors have 16-bit masters in the gaps, values of the input there, or moments that start anew.
    std::set<std::string> m_coarse, m_taken, m_reset;
};

} // namespace

void rebuildShards(Editor& editor, const Edit& edit) {
    const Layout& layout = editor.layout;
    const std::set<std::string> named(edit.records.begin(), edit.records.end());
    std::set<std::string> shards;
    std::vector<std::string> titles;
    LostRecords records;
    for (FileId id = 0; id < std::ssize(layout.files); ++id) {
        const File& file = layout.files[id];
        if (deepspeed::isLostShard(file))
            shards.insert(titles.emplace_back(file.name));
        for (std::int32_t record = 0; !named.empty() && record < std::ssize(file.records); ++record) {
            if (named.contains(recordNameOf(file.name, file.records[record].offset))) {
                records.emplace(id, record);
                titles.push_back("a record of " + file.name);
            }
        }
    }
    if (records.size() < named.size())
        refuse("the checkpoint has only {} of the records {}", records.size(), joinFirst(edit.records, 3));
    if (titles.empty())
        refuse("no ZeRO shard of this checkpoint is missing or damaged");
    if (!shards.empty() && layout.state.groups.empty())
        fail("none of the optimizer's files is left. `merge --allow-loss` writes the weights that survive");
    std::erase_if(editor.layout.findings, [&](const Finding& finding) { return shards.contains(finding.file); });
    Rebuilder(editor, editor.inputOf(edit), std::move(records)).run(titles);
}

} // namespace shardscope::editing
