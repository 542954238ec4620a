package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/go-rdma/rdma/bench/internal/report"
	"github.com/go-rdma/rdma/bench/internal/runner"
	"github.com/go-rdma/rdma/bench/internal/trial"
)

// measure runs the benchmark. If it fails or is interrupted, it still reports
// the workloads that were complete.
func measure(ctx context.Context, args []string, stdout, stderr io.Writer) error {
	o, err := parseOptions(args, stderr)
	if err != nil {
		return err
	}
	if o.list {
		return list(stdout, o.workloads)
	}
	plan := &runner.Plan{
		Conditions: o.conditions, Rounds: o.rounds, WarmUp: o.warmUp, Duration: o.duration,
		Route:  trial.Route{Transport: o.transport, Remote: o.peer != ""},
		Cgroup: o.cgroup, Profiles: o.profiles, Progress: stderr,
	}
	r := &report.Report{
		Command: commandLine(args), Started: time.Now().UTC().Truncate(time.Second), Machine: trial.ThisMachine(),
		Settings: report.Settings{Route: plan.Route, Rounds: o.rounds, WarmUp: o.warmUp, Duration: o.duration, Profiled: o.profiles != ""},
	}
	if err := arrange(ctx, o, plan, r); err != nil {
		return err
	}
	if o.twin != "" {
		if err := addCopy(plan, o.twin, o.twin+"-twin", ""); err != nil {
			return fmt.Errorf("-twin: %w", err)
		}
	}
	if o.release != "" {
		remove, err := addRelease(ctx, plan, o.release)
		if err != nil {
			return err
		}
		defer remove()
		r.Notes = append(r.Notes, fmt.Sprintf("The contender release is the same workload on the library of %s.", o.release))
	}
	if o.profiles != "" {
		r.Notes = append(r.Notes, "The figures include the profiler's time and allocations.")
	}
	for _, note := range r.Notes {
		fmt.Fprintln(stderr, note)
	}
	for _, folder := range []string{o.out, o.profiles} {
		if folder != "" {
			if err := os.MkdirAll(folder, 0o777); err != nil {
				return err
			}
		}
	}

	heats, err := plan.Run(ctx)
	if len(heats) == 0 {
		return err
	}
	if err != nil {
		r.Notes = append(r.Notes, "The run is incomplete.")
	}
	for _, heat := range heats {
		r.Add(heat)
	}
	err = errors.Join(err, r.WriteMarkdown(stdout))
	if o.out != "" {
		err = errors.Join(err, save(r, o.out))
	}
	return err
}

func save(r *report.Report, folder string) error {
	write := func(name string, format func(io.Writer) error) error {
		f, err := os.Create(filepath.Join(folder, name))
		if err != nil {
			return err
		}
		return errors.Join(format(f), f.Close())
	}
	return errors.Join(write("results.md", r.WriteMarkdown), write("results.json", r.WriteJSON), r.WritePlots(folder))
}

func list(out io.Writer, workloads []trial.Workload) error {
	columns := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for _, w := range workloads {
		fmt.Fprintf(columns, "%s\t%s\t%s\n", w.Name, w.Title, join(contenderNames([]trial.Workload{w})))
	}
	return columns.Flush()
}

var plainWord = regexp.MustCompile(`^[\w./:,=-]+$`)

// commandLine returns the shell command that repeats a run.
func commandLine(args []string) string {
	words := []string{"go -C bench run ."}
	for _, arg := range args {
		if !plainWord.MatchString(arg) {
			arg = "'" + strings.ReplaceAll(arg, "'", `'\''`) + "'"
		}
		words = append(words, arg)
	}
	return strings.Join(words, " ")
}
