#pragma once

// Under FSDP, the Trainer saves an adapter's weights under PEFT's saved names, and its optimizer's state under the
// names in the model. A layout has one tensor for both, with the name in the model.

#include "engine/layout/layout.h"

namespace shardscope {

void joinAdapterNames(Layout& layout);

/// PEFT saves frozen embeddings with an adapter if they are adapted or resized, and the shards may lack them. This
/// takes them from the adapter that the trainer exported, and gives them `kind`.
Layout withSavedEmbeddings(Layout layout, TensorKind kind);

/// Gives the weights the names that a run which loads `format` looks for. Returns nothing if they have them.
std::optional<Layout> withAdapterNamesFor(const Layout& source, std::string_view format);

} // namespace shardscope
