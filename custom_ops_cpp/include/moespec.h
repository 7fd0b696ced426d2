/* What libmoespec offers beside its operators. A program that only runs models on one rank needs none of it.
 */
#ifndef MOESPEC_H_
#define MOESPEC_H_

#include <stddef.h>
#include <stdint.h>

#define MOESPEC_EXPORT __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* The family of microkernels chosen for this processor, such as "avx2". NULL if MOESPEC_ISA names one
 * that it cannot run. */
MOESPEC_EXPORT const char* MoespecInstructionSet(void);

/* The name of each operator that has a kernel, from index 0 on, and NULL after the last. */
MOESPEC_EXPORT const char* MoespecOperator(size_t index);

#define MOESPEC_COLLECTIVES_VERSION 1

/* How the operators of ai.moespec.dist reach the other ranks of one group. Later versions only append
 * members.
 *
 * The functions are called from the thread that runs the node, by one call at a time. Each blocks, and
 * returns NULL on success or else a message that stays valid until the next call. It must give up, with a
 * message, when a peer does not answer in time. After a failure the buffers are never freed, so a transfer
 * may be left pending, and the table is not used again. */
typedef struct MoespecCollectives {
  uint32_t version; /* MOESPEC_COLLECTIVES_VERSION */
  int32_t rank;
  int32_t size;
  void* state;

  /* Every rank's `bytes` bytes arrive on every rank, in the order of the ranks. */
  const char* (*all_gather)(void* state, const void* send, void* receive, int64_t bytes);

  /* `send` holds send_bytes[r] bytes for each rank r in turn, without gaps; `receive` likewise from each. */
  const char* (*all_to_all)(void* state, const void* send, const int64_t* send_bytes, void* receive,
                            const int64_t* receive_bytes);
} MoespecCollectives;

/* Copies the table and makes it the group that nodes call `name`, for every session of the process.
 * Returns NULL, or a static message: the name is taken, or the table is invalid. */
MOESPEC_EXPORT const char* MoespecRegisterGroup(const char* name, const MoespecCollectives* collectives);

/* Waits for a call that is using the group. Afterwards the table's functions are never called again. */
MOESPEC_EXPORT void MoespecUnregisterGroup(const char* name);

#ifdef __cplusplus
}
#endif

#endif /* MOESPEC_H_ */
