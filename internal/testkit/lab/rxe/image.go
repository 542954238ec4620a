//go:build linux

package main

import (
	"context"
	"crypto/sha256"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"

	"golang.org/x/sys/unix"
)

var (
	//go:embed mkimage.sh
	mkimageScript string
	//go:embed init.sh
	initScript string
)

// prepareImage installs what the guests need, and returns a cached directory
// that holds vmlinuz and initrd.
func prepareImage(ctx context.Context) (string, error) {
	if runtime.GOARCH != "amd64" {
		return "", errors.New("the Soft-RoCE guests need an amd64 machine; elsewhere, add a device with: rdma link add rxe0 type rxe netdev INTERFACE")
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	cache = filepath.Join(cache, "rdmanet-lab")
	if err := os.MkdirAll(cache, 0o755); err != nil {
		return "", err
	}
	lock, err := os.Open(cache)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return "", fmt.Errorf("locking %s: %w", cache, err)
	}

	if err := installPackages(ctx); err != nil {
		return "", err
	}
	recipe := sha256.Sum256([]byte(mkimageScript + initScript))
	image := filepath.Join(cache, fmt.Sprintf("image-%x", recipe[:6]))
	if _, err := os.Stat(image); err == nil {
		return image, nil
	}
	if err := buildImage(ctx, image); err != nil {
		return "", fmt.Errorf("building the guests' image: %w", err)
	}
	return image, nil
}

func buildImage(ctx context.Context, image string) error {
	work, err := os.MkdirTemp(filepath.Dir(image), "build")
	if err != nil {
		return err
	}
	defer os.RemoveAll(work)
	if err := downloadKernel(ctx, work); err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(work, "init"), []byte(initScript), 0o644); err != nil {
		return err
	}
	if _, err := output(ctx, work, "bash", "-c", mkimageScript); err != nil {
		return err
	}
	return os.Rename(filepath.Join(work, "image"), image)
}
