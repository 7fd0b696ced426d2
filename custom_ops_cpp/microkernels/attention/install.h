// Builds the table from the shared bodies. An instruction set's file first defines their primitives.
#pragma once

#include "microkernels/attention/few_queries.h"
#include "microkernels/attention/many_queries.h"
#include "microkernels/recurrence/strips.h"

namespace moespec {
namespace {

void install_attention(AttentionKernels& table) {
  install_coded_rows(table);
  install_few_queries(table);
  install_many_queries(table);
  table.recur = recurrence::recur;
}

}  // namespace
}  // namespace moespec
