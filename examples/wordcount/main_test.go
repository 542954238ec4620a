package main

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
)

func write(t *testing.T, text string) (path string, counts map[string]int64) {
	path, counts = filepath.Join(t.TempDir(), "text"), map[string]int64{}
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	for word := range strings.FieldsSeq(text) {
		counts[word]++
	}
	return path, counts
}

func TestPartsCoverAFileOnce(t *testing.T) {
	for _, text := range []string{"", "a", "a\nb\nc\n", "\n\nlong-word and no end", "a b\r\nb\tc\u00a0d\n\xff"} {
		path, want := write(t, text)
		for parts := int64(1); parts < 30; parts++ {
			got := map[string]int64{}
			for part := range parts {
				counts, err := countPart(path, part, parts)
				require.NoError(t, err)
				for word, n := range counts {
					got[word] += n
				}
			}
			assert.Equal(t, want, got, "%q in %d parts", text, parts)
		}
	}
}

func TestCountsAgreeWithOneProcess(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	zipf := rand.NewZipf(random, 1.1, 1, 20_000)
	var text, want strings.Builder
	for range 100_000 {
		fmt.Fprintf(&text, "wörd%x%s", zipf.Uint64(), []string{" ", " ", "\t", "\n", " \r\n"}[random.IntN(5)])
	}
	text.WriteString(strings.Repeat("long", 50_000))
	path, counts := write(t, text.String())
	for _, word := range slices.Sorted(maps.Keys(counts)) {
		fmt.Fprintln(&want, word, counts[word])
	}

	program := lab.Program(t, "examples/wordcount")
	for name, command := range map[string][]string{
		"alone": {program, path},
		// The two options let mpirun itself start on a small machine, and as root.
		"mpirun": {"mpirun", "--oversubscribe", "--allow-run-as-root", "-n", "4", program, path},
	} {
		t.Run(name, func(t *testing.T) {
			if _, err := exec.LookPath(command[0]); err != nil && os.Getenv("RDMALAB_MPIRUN_REQUIRED") == "" {
				t.Skip("needs mpirun, from Debian's openmpi-bin")
			}
			p := lab.Loopback().Exec(t, lab.Options{}, command...)
			require.NoError(t, p.Wait(t))
			assert.Equal(t, want.String(), p.Output())
		})
	}
}
