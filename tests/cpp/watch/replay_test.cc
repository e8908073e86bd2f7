#include "watch/replay.h"

#include <gmock/gmock.h>

#include "simulated_job.h"
#include "temporary_folder.h"
#include "watch/skimming.h"

namespace stepwatch {
namespace {

// The file of rank 0's node, in a job of two nodes whose other one has been killed.
class JudgesFile : public testing::Test {
 protected:
  JudgesFile() {
    job.Train(5);
    AddSnapshot({.witness = "n0", .is_judge = true, .heard = 1});
    opening_bytes = bytes.size();
    job.Train(2000);  // so that a snapshot outgrows the first look at a file
    copy = job[1].Observe();
    job[0].Enter();
    job.Pass(60 * kSecond);
    AppendChunk({0, Note(Tick{.now_ns = job[0].now_ns})}, bytes);
    closing_at = bytes.size();
    const Absence absence{
        {"n1", "n1", "", Members::Of(Ranks{1})}, job[0].now_ns - 60 * kSecond, 60 * kSecond};
    AddSnapshot({.witness = "n0", .is_judge = true, .absent = {absence}});
    AppendChunk({1, Copy{copy}}, bytes);
  }

  void AddSnapshot(const Contacts& contacts) {
    AppendChunk({.body = Limits{}}, bytes);
    AppendChunk({0, job[0].Observe()}, bytes);
    AppendChunk({.body = contacts}, bytes);
  }
  std::filesystem::path Write(const std::string& content) const {
    folder.Write("file", content);
    return folder.path() / "file";
  }
  Report Read(const std::string& content, Depth depth) const {
    return ReadReport({NodeFiles{RecordFile{Write(content), "n0.swr"}}}, depth);
  }

  TemporaryFolder folder;
  SimulatedJob job{2};
  Digest copy;
  std::string bytes = FileHeader();
  size_t opening_bytes = 0;
  size_t closing_at = 0;
};

TEST_F(JudgesFile, AloneGivesTheVerdictAtEitherDepth) {
  for (const Depth depth : {Depth::kEverything, Depth::kOutcome}) {
    const Report report = Read(bytes, depth);
    EXPECT_EQ(Gist(report.verdict), "node_lost/vanished[1]");
    EXPECT_TRUE(report.has_copies);
    EXPECT_EQ(report.digests.at(1).steps, 2005);
  }
}

TEST_F(JudgesFile, OnlyAWholeClosingSnapshotSparesTheReplay) {
  EXPECT_EQ(ReadClosingSnapshot(Write(bytes)).size(), 4);
  EXPECT_TRUE(ReadClosingSnapshot(Write(bytes.substr(0, closing_at))).empty());
  EXPECT_TRUE(ReadClosingSnapshot(Write(bytes.substr(0, bytes.size() - 1))).empty());
  EXPECT_EQ(Read(bytes.substr(0, closing_at + 500), Depth::kOutcome).digests.at(0).steps, 5);
  bytes[closing_at + 500] ^= 1;
  EXPECT_TRUE(ReadClosingSnapshot(Write(bytes)).empty());
}

TEST_F(JudgesFile, ItsLabelIsThatOfItsFirstDigestAndNeverACopys) {
  const FileLabel whole = ReadLabel(Write(bytes)).value();
  EXPECT_EQ(whole.identity.origin.node, "n0");
  EXPECT_EQ(ReadLabel(Write(bytes.substr(0, opening_bytes))).value().written_ns, whole.written_ns);
  const FileLabel headless = ReadLabel(Write(bytes.substr(opening_bytes))).value();
  EXPECT_GT(headless.written_ns, whole.written_ns);
  EXPECT_THAT(headless.ranks, testing::ElementsAre(0));
  EXPECT_FALSE(ReadLabel(Write("")));
  EXPECT_FALSE(ReadLabel(folder.path()));
}

}  // namespace
}  // namespace stepwatch
