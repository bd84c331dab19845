#include "engine/edits/cast.h"

#include "engine/layout/expression.h"

#include <cmath>

namespace shardscope {
namespace {

class Cast : public Expression {
public:
    Cast(const Tensor& tensor, const Content& content) : m_tensor(tensor), m_content(content) {}

    void evaluate(const Values& values, TensorReader& reader, const Slice& slice, Range range, DType as,
                  std::byte* out) const override {
        const DType dtype = values.content.dtype;
        // A read in yet another type must still see the rounding.
        std::vector<std::byte> rounded(as == dtype ? 0 : bytesOf(dtype, range.size()));
        std::byte* const cast = as == dtype ? out : rounded.data();
        reader.read(inputOf(values), slice, range, dtype, cast);
        if (canOverflow(m_content.dtype, dtype) && holdsInfinity(dtype, cast, range.size()))
            requireInfiniteBefore(values, reader, slice, range, cast);
        if (as != dtype)
            convertElements(dtype, cast, as, out, range.size());
    }

    std::vector<Values> inputs(const Values& values) const override { return {inputOf(values)}; }

private:
    Values inputOf(const Values& values) const { return {m_tensor, m_content, values.replica}; }

    void requireInfiniteBefore(const Values& values, TensorReader& reader, const Slice& slice, Range range,
                               const std::byte* cast) const {
        const DType dtype = values.content.dtype;
        std::vector<double> exact(range.size());
        reader.read(inputOf(values), slice, range, DType::F64, reinterpret_cast<std::byte*>(exact.data()));
        for (Index i = 0; i < range.size(); ++i)
            if (std::isfinite(exact[i]) && holdsInfinity(dtype, cast + bytesOf(dtype, i), 1))
                fail("{} ({}) holds {}, which would become infinite as {}. `merge --dtype {}` keeps it", m_tensor.name,
                     m_content.role, exact[i], nameOf(dtype),
                     m_content.dtype == DType::F64 ? "float64"
                     : std::abs(exact[i]) < 3e38   ? "bf16"
                                                   : "fp32");
    }

    const Tensor& m_tensor;
    const Content& m_content;
};

} // namespace

Content castTo(DType dtype, const Tensor& tensor, const Content& content) {
    return {.role = content.role,
            .dtype = dtype,
            .combine = Combine::Computed,
            .expression = std::make_shared<const Cast>(tensor, content)};
}

} // namespace shardscope
