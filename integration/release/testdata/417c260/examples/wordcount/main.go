// Wordcount counts the words of a file in a map that all ranks share.
//
//	mpirun -n 4 wordcount FILE
//
// Rank 0 prints each word with its count, in order. Every rank must see the file.
package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"maps"
	"math"
	"os"
	"slices"
	"strings"

	"github.com/go-rdma/rdma/rdmanet/pgas"
)

func main() {
	if len(os.Args) != 2 {
		fmt.Fprintln(os.Stderr, "usage: wordcount FILE")
		os.Exit(2)
	}
	if err := run(context.Background(), os.Args[1]); err != nil {
		fmt.Fprintln(os.Stderr, "wordcount:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, path string) error {
	g, err := pgas.Join(ctx, nil)
	if err != nil {
		return err
	}
	defer g.Close()
	counts, err := share(ctx, g)
	if err != nil {
		return err
	}
	mine, err := countPart(path, int64(g.Rank()), int64(g.Size()))
	if err != nil {
		return err
	}
	for word, n := range mine {
		if _, err := counts.Update(ctx, word, func(sum int64, _ bool) int64 { return sum + n }); err != nil {
			return err
		}
	}
	if err := g.Barrier(ctx); err != nil {
		return err
	}
	if g.Rank() == 0 {
		if err := report(ctx, counts); err != nil {
			return err
		}
	}
	return g.Barrier(ctx) // a rank's part of the map goes when the rank does
}

// share has rank 0 make the map, and leave its ID in its starter memory.
func share(ctx context.Context, g *pgas.Group) (*pgas.Map[string, int64], error) {
	notice := pgas.WordAt[pgas.ID](g, g.Starter(0))
	if g.Rank() == 0 {
		counts, err := pgas.NewMap[string, int64](ctx, g)
		if err != nil {
			return nil, err
		}
		notice.Swap(counts.ID(), pgas.None)
	}
	if err := g.Barrier(ctx); err != nil {
		return nil, err
	}
	id, err := notice.Load(pgas.None).Old(ctx)
	if err != nil {
		return nil, err
	}
	return pgas.OpenMap[string, int64](ctx, g, id)
}

// countPart counts the lines that start in one of so many equal parts of a file.
func countPart(path string, part, parts int64) (map[string]int64, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is no regular file, of which each rank could read a part", path)
	}
	from, to := info.Size()*part/parts, info.Size()*(part+1)/parts
	at := max(from-1, 0) // the rest of the line that this byte is in is not ours
	lines, counts := bufio.NewReader(io.NewSectionReader(f, at, math.MaxInt64-at)), map[string]int64{}
	for at < to && err == nil {
		var line string
		if line, err = lines.ReadString('\n'); at >= from {
			for word := range strings.FieldsSeq(line) {
				counts[word]++
			}
		}
		at += int64(len(line))
	}
	if err == io.EOF {
		err = nil
	}
	return counts, err
}

func report(ctx context.Context, counts *pgas.Map[string, int64]) error {
	entries, failure := counts.All(ctx)
	all := maps.Collect(entries)
	if err := failure(); err != nil {
		return err
	}
	out := bufio.NewWriter(os.Stdout)
	for _, word := range slices.Sorted(maps.Keys(all)) {
		fmt.Fprintln(out, word, all[word])
	}
	return out.Flush()
}
