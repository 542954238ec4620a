//go:build linux

package main

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
)

// guestPackages are installed on this machine, whose files the guests use.
var guestPackages = []string{
	"qemu-system-x86", "busybox-static", "cpio", "kmod", "xz-utils",
	"iproute2", "nftables", "ibverbs-providers", "ibverbs-utils", "rdmacm-utils", "curl",
	"redis-server", "redis-tools", "wireguard-tools",
}

// installPackages installs the guestPackages that are missing.
func installPackages(ctx context.Context) error {
	if _, err := exec.LookPath("dpkg-query"); err != nil {
		return fmt.Errorf("the Soft-RoCE guests need Debian; run the tests in a Debian container or on a machine with an RDMA device: %w", err)
	}
	missing := slices.DeleteFunc(slices.Clone(guestPackages), func(name string) bool {
		status, err := output(ctx, "", "dpkg-query", "--show", "--showformat=${db:Status-Status}\n", name)
		return err == nil && slices.Contains(strings.Fields(status), "installed")
	})
	if len(missing) == 0 {
		return nil
	}
	progress("installing %s", strings.Join(missing, " "))
	err := aptGet(ctx, "update")
	if err == nil {
		err = aptGet(ctx, append([]string{"install", "--yes", "--no-install-recommends"}, missing...)...)
	}
	if err != nil {
		return fmt.Errorf("cannot install packages (%w); as root, run:\n\tapt-get update && apt-get install --no-install-recommends %s",
			err, strings.Join(missing, " "))
	}
	return nil
}

// aptGet runs apt-get as root. Sudo asks for a password only on a terminal.
func aptGet(ctx context.Context, args ...string) error {
	argv := append([]string{"env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300"}, args...)
	if os.Geteuid() != 0 {
		argv = append([]string{"sudo"}, argv...)
	}
	_, err := output(ctx, "", argv...)
	return err
}

// downloadKernel puts the package of Debian's kernel into dir, without
// installing it. If apt's lists are missing or stale it refreshes them.
func downloadKernel(ctx context.Context, dir string) error {
	download := func() error {
		name, err := kernelPackage(ctx)
		if err != nil {
			return err
		}
		progress("fetching %s", name)
		_, err = output(ctx, dir, "apt-get", "-qq", "download", name)
		return err
	}
	if download() == nil {
		return nil
	}
	if err := aptGet(ctx, "update"); err != nil {
		return fmt.Errorf("cannot refresh the package lists (%w); as root, run:\n\tapt-get update", err)
	}
	return download()
}

// kernelPackage prefers Linux 6.12, which Debian 12 offers beside its own
// older kernel, and otherwise takes the release's default.
func kernelPackage(ctx context.Context) (string, error) {
	metapackages := []string{"linux-image-6.12-amd64", "linux-image-amd64"}
	for _, meta := range metapackages {
		depends, err := output(ctx, "", "apt-cache", "depends", meta)
		if err != nil {
			continue
		}
		for line := range strings.Lines(depends) {
			if name, ok := strings.CutPrefix(strings.TrimSpace(line), "Depends: linux-image-"); ok {
				return "linux-image-" + name, nil
			}
		}
	}
	return "", fmt.Errorf("apt knows neither %s: the Soft-RoCE guests need Debian", strings.Join(metapackages, " nor "))
}

// output runs a program in dir, and returns its standard output.
func output(ctx context.Context, dir string, argv ...string) (string, error) {
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.Dir = dir
	cmd.Env = append(cmd.Environ(), "LC_ALL=C")
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s", argv[0], err, bytes.TrimSpace(stderr.Bytes()))
	}
	return string(out), nil
}
