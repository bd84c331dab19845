#pragma once

// This collects what the ranks hold of one tensor, and sorts it into replicas.

#include "engine/formats/common/layout_builder.h"
#include "engine/formats/ranks/rank_value.h"

namespace shardscope::ranks {

class Holdings {
public:
    Holdings(Shape shape, DType dtype, Sharding sharding = {})
        : shape(std::move(shape)), dtype(dtype), sharding(std::move(sharding)) {}

    Shape shape;
    DType dtype;
    /// This is as the first rank has it.
    Sharding sharding;

    /// Refuses a value of another shape, type or mesh than the ranks' before it.
    void add(LayoutBuilder& builder, FileId file, const RankValue& value);
    /// Adds a range of the flattened tensor.
    void add(Range range, Address address);
    /// Records that an unreadable file holds this.
    void addLost(FileId file, const Slice& slice);

    /// Says where the values lie. Tensors with equal places are tied.
    std::vector<Index> places() const;
    /// Tells whether the records' CRCs show that the other tensor has the same values.
    bool isCopyOf(const Holdings& other, const Layout& layout) const;

    /// Makes this the tensor's content for that role.
    void attach(LayoutBuilder& builder, Tensor& tensor, std::string_view role) const;

private:
    /// Most shards are one run of the flattened tensor, and need no slice.
    struct Holding {
        Range range;
        Address address;
        SlicePtr slice;
        Shape strides;

        std::vector<Index> region() const;
        bool hasValuesOf(const Holding& other, const Layout& layout) const;
    };

    void add(const Slice& slice, Address address, Shape strides);

    std::vector<Holding> m_holdings;
};

} // namespace shardscope::ranks
