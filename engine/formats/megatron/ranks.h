#pragma once

// This says which slices of which tensors each of Megatron's ranks holds.

#include "engine/formats/megatron/names.h"
#include "engine/models/split_rules.h"

#include <unordered_map>

namespace shardscope::megatron {

struct Degrees {
    int tp = 1;
    int pp = 1;
    int ep = 1;
    /// Experts have a tensor-parallel size of their own.
    int expertTp = 1;

    /// The experts then have an optimizer and groups of their own.
    bool separatesExperts() const { return ep > 1 || expertTp != tp; }
    bool operator==(const Degrees&) const = default;
};

struct Rank {
    int pp = 0;
    /// Tensor ranks vary fastest within a stage, both for the experts and for the rest.
    int inStage = 0;
    int tp = 0;
    int expertTp = 0;
    int ep = 0;

    static Rank at(const Degrees& degrees, int pp, int inStage);
};

/// Lists the ranks that are the first to hold some slice, which are those that save in the `torch` format.
std::vector<Rank> savingRanksOf(const Degrees& degrees);
std::string folderOf(const Rank& rank, const Degrees& degrees);

/// A chunk is the part of the model that one stage holds, or one of its virtual stages.
struct ModelChunk {
    Range layers;
    bool isFirst = false;
    bool isLast = false;
};

/// A tensor's slice on one rank.
struct Held {
    const Tensor* tensor = nullptr;
    SlicePtr slice;
    /// This is the rank's name for it, with the global numbers.
    std::string name;
    bool isExpert = false;
    /// The first and the last stage each hold a tied embedding, in a bucket of its own.
    bool isShared = false;
};

/// Cuts tensors for tensor parallelism, by the rules of the user or else of Megatron.
class Cutter {
public:
    /// The tensors may be full or one rank's slices, and must outlive this.
    Cutter(const std::vector<const Tensor*>& tensors, const Degrees& degrees, const LayerImpl& impl,
           const std::string& rules);

    int degreeOf(const Tensor& tensor) const;
    /// The kind is Unknown if no rule covers a tensor that several ranks share.
    Split splitOf(const Tensor& tensor) const;
    /// Gives one slice for each tensor rank. A vocabulary is padded to `rows`, or else keeps its own.
    std::vector<SlicePtr> slicesOf(const Tensor& full, const Split& split, std::optional<Index> rows = {}) const;

private:
    Degrees m_degrees;
    SplitRules m_rules;
};

/// It refuses a tensor that a plain GPTModel does not have, as its stage and its place are not known.
class RankContents {
public:
    RankContents(const std::vector<const Tensor*>& tensors, const Degrees& degrees, const LayerImpl& impl,
                 const std::string& rules, std::optional<Index> vocabularyRows = {});

    Index layers() const { return std::ssize(m_layers); }
    Index firstExpertOf(const Rank& rank) const { return rank.ep * (m_experts / m_degrees.ep); }
    /// Lists the chunk's parameters and buffers on that rank, in the order of its state dict.
    std::vector<Held> heldBy(const Rank& rank, const ModelChunk& chunk) const;

private:
    struct Member {
        const Tensor* tensor;
        std::string name;
        std::optional<Index> expert;
        std::vector<SlicePtr> slices;
    };

    Degrees m_degrees;
    Index m_experts = 0;
    std::vector<Member> m_before, m_after;
    std::vector<std::vector<Member>> m_layers;
};

/// Adds the part to the first replica that lacks its slice. The slices of a tensor must come from one Cutter::slicesOf.
void addPart(Tensor& tensor, std::string_view role, DType dtype, Part part);

} // namespace shardscope::megatron
