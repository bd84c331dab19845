#pragma once

// Lightning saves one dict in one of three forms: a torch.save file, a DeepSpeed checkpoint whose client state it is,
// or DCP shards with the rest in meta.pt. The formats read and write those forms, and this adds what Lightning means by
// them.

#include "engine/formats/common/format.h"
#include "engine/messages/checkpoint.h"

namespace shardscope::lightning {

/// This is the registry's name for the single file, as `reshape` writes it.
inline constexpr std::string_view fileFormat = "lightning";

/// Runs after a format's reader, and does nothing unless Lightning saved the checkpoint.
void read(LayoutBuilder& builder);

/// Names the format in which `reshape` writes the same kind of checkpoint. A single file is read as "torch".
std::string ownFormatOf(const Layout& layout);

/// Gives the source with its state where Lightning looks for it in that format, or nothing if Lightning did not save
/// it.
std::optional<Layout> arrangedFor(std::string_view format, const Layout& source, const ReshapeRequest& request);
/// Says how Lightning resumes from the output, which was written from an arranged source.
void stateRequirements(TargetBuilder& builder);

/// Writes the single file from an arranged source.
void write(TargetBuilder& builder);

} // namespace shardscope::lightning
