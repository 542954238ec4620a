package main

import (
	"bytes"
	"debug/buildinfo"
	"debug/elf"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/go-rdma/rdma/cmd/rdmanet/internal/gocmd"
)

func newGo() *cobra.Command {
	return &cobra.Command{
		Use:   "go ARGS",
		Short: "Run the go command so that the program's TCP connections are accelerated",
		Long: `Run the go command so that the program's TCP connections are accelerated.

build, install, run and test use a standard library that has rdmanet below package net.
Any other command is passed through. Nothing in the module or the toolchain is changed.`,
		Example:            "  rdmanet go build ./cmd/server",
		DisableFlagParsing: true,
		RunE: func(cmd *cobra.Command, args []string) error {
			return execute(gocmd.Prepare(args, cmd.ErrOrStderr()))
		},
	}
}

func newWith() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "with COMMAND [ARGS]",
		Short:   "Run a command, such as make, for which `go` is `rdmanet go`",
		Example: "  rdmanet with make release",
		Args: func(cmd *cobra.Command, args []string) error {
			return operands("COMMAND")(cmd, args[:min(len(args), 1)])
		},
		RunE: func(_ *cobra.Command, args []string) error { return execute(gocmd.With(args)) },
	}
	cmd.Flags().SetInterspersed(false)
	return cmd
}

func execute(c gocmd.Command, err error) error {
	if err == nil {
		err = c.Exec()
	}
	return failure{err}
}

func newIdentify() *cobra.Command {
	return &cobra.Command{
		Use:   "identify FILE",
		Short: "Tell whether `rdmanet go` has built a program",
		Long:  "Tell whether `rdmanet go` has built a program, and with which transports. The exit status is 1 if it has not.",
		Args:  operands("FILE"),
		RunE: func(cmd *cobra.Command, args []string) error {
			transports, err := identify(args[0])
			if err != nil {
				return failure{err}
			}
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "%s: built by `rdmanet go`, with %s\n", printable(args[0]), transports)
			return err
		},
	}
}

// identify goes by the names of functions, which a stripped program still has.
func identify(name string) (transports string, err error) {
	if _, err := buildinfo.ReadFile(name); err != nil {
		return "", err
	}
	notOurs := errors.New(name + " was not built by `rdmanet go`, or does not use package net")
	file, err := elf.Open(name)
	if err != nil {
		return "", notOurs
	}
	defer file.Close()
	has := func(function string) bool {
		return slices.ContainsFunc(file.Sections, func(s *elf.Section) bool {
			data, _ := s.Data()
			return bytes.Contains(data, []byte("\x00"+function))
		})
	}
	switch {
	case !has("internal/rdmanet/shell."):
		return "", notOurs
	case has("internal/rdmanet/purego."):
		return "shared memory and RDMA", nil
	}
	return "shared memory and no RDMA", nil
}
