#pragma once

#include "engine/training/optimizers/optimizer.h"

namespace shardscope::training {

/// The error-compensated 1-bit all-reduce, for many tensors in two collectives. As a worker, each rank sends the signs
/// of each chunk to that chunk's server; as a server, it averages, compresses again and sends the signs to all.
///
/// A round is begin(), add() for every parameter, exchange(), reading the results, and end().
class CompressedMean {
public:
    enum class Scheme : std::uint8_t {
        PerTensor, ///< Each tensor has one scale, and is padded and cut evenly.
        Joined,    ///< All tensors share one scale, as in 1-bit LAMB.
        ByOwner,   ///< Each tensor has one scale, and is cut as ZeRO-1 cuts it.
    };

    CompressedMean(const ModelState& state, const std::vector<const Parameter*>& parameters, Scheme scheme);

    void begin(bool diagnose);
    /// This rank's value is keep * momentum + gain * gradient. Either may be undefined.
    void add(const Parameter& parameter, const at::Tensor& momentum, double keep, const at::Tensor& gradient,
             double gain);
    void exchange();
    /// Writes a range of the mean to `values`, with zeros where `mask` (optional, of the full tensor) is 0. The range
    /// is the full tensor, or one of chunksOf().
    void read(const Parameter& parameter, Range range, const at::Tensor& mask, const at::Tensor& values) const;
    /// Returns the mean as messages for kernels::Update, or none if it is not held as messages.
    std::vector<std::pair<Range, const std::uint8_t*>> chunksOf(const Parameter& parameter) const;
    /// `masks` go by Parameter::index. Gives an event if the round was to be diagnosed.
    std::optional<CompressionEvent> end(const std::vector<at::Tensor>& masks);

    void clearErrors();
    void describe(ExtraState& extra) const;
    /// On other ranks or chunks than were saved, each worker takes on all that was still owed to the mean.
    void restore(const SavedState& saved);
    Index bytes() const;

private:
    /// What is compressed with one scale.
    struct Unit {
        /// The span lies in the worker error, and includes padding.
        Range span;
        /// Each server has a chunk, counted from the unit's start, and a place for that chunk's message in m_messages.
        std::vector<Range> chunks;
        std::vector<Index> messages;
        Index serverOffset = 0;
    };

    struct Segment {
        const Parameter* parameter = nullptr;
        std::size_t unit = 0;
        /// The span lies in the worker error, and includes the padding after the tensor.
        Range span;
        at::Tensor sample;
    };

    void addUnit(const std::vector<const Parameter*>& parameters);
    const Segment& segmentOf(const Parameter& parameter) const { return m_segments[m_segmentOf[parameter.index]]; }
    /// Returns the part of a segment that this rank serves, counted from the segment's start.
    Range servedIn(const Segment& segment) const;
    at::Tensor workerErrorOf(const Segment& segment) const;
    at::Tensor serverErrorOf(const Segment& segment) const;
    at::Tensor sampleOf(const at::Tensor& values) const;
    void compressAsWorker();
    void compressAsServer(const at::Tensor& received);
    void joinResult();
    double cosine(const std::vector<at::Tensor>& masks) const;

    const ModelState& m_state;
    const Scheme m_scheme;
    std::vector<Unit> m_units;
    std::vector<Segment> m_segments;
    std::vector<std::size_t> m_segmentOf;
    /// The messages for each server take this many bytes.
    std::vector<Index> m_counts;
    Index m_sampleStride = 1;
    at::Tensor m_workerError;
    at::Tensor m_serverError;
    at::Tensor m_messages;

    // These belong to the current round.
    bool m_diagnose = false;
    /// This sums the squares that each segment's worker compresses.
    at::Tensor m_squares;
    /// Where messages cannot be read tensor by tensor, this holds the entire mean, laid out like the worker error.
    at::Tensor m_result;
};

} // namespace shardscope::training
