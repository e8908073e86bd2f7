// Names in a run directory: DIR/attempt-N/NODE.SEGMENT.swr.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace stepwatch {

// Attempt number -> folder.
std::map<int, std::filesystem::path> ListAttempts(const std::filesystem::path& run);

// Node -> its files, oldest first.
std::map<std::string, std::vector<std::filesystem::path>> ListSegments(
    const std::filesystem::path& attempt);

std::filesystem::path SegmentPath(const std::filesystem::path& attempt, const std::string& node,
                                  int segment);

// Joins the latest attempt if another node of the same launch began it, and else begins the next.
// Nodes need nothing but the shared directory to agree.
std::filesystem::path ClaimAttempt(const std::filesystem::path& run, const std::string& launch,
                                   const std::string& node);

// Keeps a later launch that looks the same from joining this attempt.
void CloseAttempt(const std::filesystem::path& attempt);

void SyncDirectory(const std::filesystem::path& directory);

}  // namespace stepwatch
