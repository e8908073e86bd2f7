// Lock-free lists for reusing objects on the hot path. A node has a `next` pointer.
#pragma once

#include <atomic>

namespace stepwatch {

template <class Node>
class FreeList {
 public:
  void Push(Node* node) {
    node->next = head_.load(std::memory_order_relaxed);
    while (!head_.compare_exchange_weak(node->next, node, std::memory_order_release)) {
    }
  }

  // Null if the list is empty, or if another thread is popping: that rules out the ABA problem
  // without making anybody wait.
  Node* TryPop() {
    if (popping_.exchange(true, std::memory_order_acquire)) return nullptr;
    Node* node = head_.load(std::memory_order_acquire);
    while (node != nullptr &&
           !head_.compare_exchange_weak(node, node->next, std::memory_order_acquire)) {
    }
    popping_.store(false, std::memory_order_release);
    return node;
  }

  // Newest first. Not for a list that is also popped.
  Node* TakeAll() { return head_.exchange(nullptr, std::memory_order_acquire); }

 private:
  std::atomic<Node*> head_ = nullptr;
  std::atomic<bool> popping_ = false;
};

}  // namespace stepwatch
