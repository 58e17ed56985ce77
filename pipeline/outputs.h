#pragma once

#include <tessera/pipeline/mailbox.h>
#include <tessera/pipeline/stages.h>
#include <tessera/runtime/support/tensors.h>

namespace tessera::detail {

/// Joins the outputs of all micro-batches of all pipelines, as plain tensors on every rank. On the
/// mesh of a last stage, `own` has the outputs of each of its micro-batches.
Tensors gather_outputs(Mailbox& mailbox, const std::vector<Stages>& pipelines, int64_t rows,
                       const std::vector<Tensors>& own);

}  // namespace tessera::detail
