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
        PerTensor, ///< One scale for each tensor, which is padded and cut evenly.
        Joined,    ///< All tensors as one, as in 1-bit LAMB.
        ByOwner,   ///< One scale for each tensor, which is cut as ZeRO-1 cuts it.
    };

    CompressedMean(const ModelState& state, const std::vector<const Parameter*>& parameters, Scheme scheme);

    void begin(bool diagnose);
    /// This rank's value is keep * momentum + gain * gradient. Either may be undefined.
    void add(const Parameter& parameter, const at::Tensor& momentum, double keep, const at::Tensor& gradient,
             double gain);
    void exchange();
    /// Writes a range of the mean to `values`, with zeros where `mask` (optional, of the whole tensor) is 0.
    /// The range is the whole tensor, or one of chunksOf().
    void read(const Parameter& parameter, Range range, const at::Tensor& mask, const at::Tensor& values) const;
    /// The mean as messages for kernels::Update; none if it is not held as messages.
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
        /// In the worker error, padding included.
        Range span;
        /// For each server: its chunk, from the unit's start, and where that chunk's message lies in m_messages.
        std::vector<Range> chunks;
        std::vector<Index> messages;
        Index serverOffset = 0;
    };

    struct Segment {
        const Parameter* parameter = nullptr;
        std::size_t unit = 0;
        /// In the worker error. It includes the padding after the tensor.
        Range span;
        at::Tensor sample;
    };

    void addUnit(const std::vector<const Parameter*>& parameters);
    const Segment& segmentOf(const Parameter& parameter) const { return m_segments[m_segmentOf[parameter.index]]; }
    /// The part of a segment that this rank serves, from the segment's start.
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
    /// The bytes of the messages for each server.
    std::vector<Index> m_counts;
    Index m_sampleStride = 1;
    at::Tensor m_workerError;
    at::Tensor m_serverError;
    at::Tensor m_messages;

    // Of the current round.
    bool m_diagnose = false;
    /// The squares that each segment's worker compresses.
    at::Tensor m_squares;
    /// The whole mean, laid out like the worker error, where messages cannot be read tensor by tensor.
    at::Tensor m_result;
};

} // namespace shardscope::training
