#include "engine/formats/merge_source.h"

#include "engine/formats/adapter_state.h"
#include "engine/formats/consolidated/adapter_folder.h"
#include "engine/formats/quantized/dequantized.h"

namespace shardscope {

MergeSource fitForMerge(std::shared_ptr<const Layout> source, MergeRequest request, bool writesFolder) {
    if (writesFolder && consolidated::holdsAdapter(*source, request)) {
        request.trainableOnly |= !consolidated::holdsBaseOfAdapter(*source);
        if (request.trainableOnly)
            source = std::make_shared<const Layout>(withSavedEmbeddings(*source, TensorKind::Trainable));
    }
    if (!request.dtype.empty() && !request.trainableOnly)
        source = fullyDequantized(std::move(source));
    return {std::move(source), std::move(request)};
}

} // namespace shardscope
