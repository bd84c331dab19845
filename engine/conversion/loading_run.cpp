#include "engine/conversion/loading_run.h"

#include "engine/conversion/like.h"
#include "engine/edits/precision.h"
#include "engine/models/model_form.h"
#include "engine/models/model_order.h"
#include "engine/support/text.h"

namespace shardscope {
namespace {

DType precisionNamed(const std::string& name) {
    const std::optional<DType> type = dtypeNamed(lowerCase(name));
    if (type != DType::F32 && type != DType::BF16 && type != DType::F16)
        refuse("--precision takes fp32, bf16 or fp16, not '{}'", name);
    return *type;
}

} // namespace

FittedSource fitToLoadingRun(std::shared_ptr<const Layout> source, ReshapeRequest request) {
    request.format = lowerCase(request.format);
    const bool changesFormat = !request.format.empty() && request.format != source->format;
    const bool startsZero = source->state.groups.empty() && (request.zeroStage > 0 || request.format == "universal");
    if (request.like.empty() && request.precision.empty() && !(source->model && (changesFormat || startsZero)))
        return {std::move(source), std::move(request)};
    Layout layout = *source;
    std::vector<std::string> warnings;
    if (!request.like.empty()) {
        warnings = followExample(layout, request);
    } else if (changesFormat || startsZero) {
        if (isSavedModel(layout))
            layout = inMemoryForm(std::move(layout));
        startsZero ? groupAllParameters(layout) : orderAsModel(layout);
    }
    if (!request.precision.empty())
        setTrainingPrecision(layout, precisionNamed(request.precision));
    return {std::make_shared<const Layout>(std::move(layout)), std::move(request), std::move(warnings)};
}

} // namespace shardscope
