package verbs

import (
	"errors"
	"fmt"
	"os"
	"syscall"
)

// Allocate maps size zeroed bytes outside the Go heap, and registers them.
func (pd *ProtectionDomain) Allocate(size int, access Access) (*MemoryRegion, error) {
	return pd.allocate(size, access, nil)
}

// allocate takes the pages from the given nodes, or from any if there are none.
func (pd *ProtectionDomain) allocate(size int, access Access, nodes []NUMANode) (*MemoryRegion, error) {
	if size < 1 {
		return nil, fmt.Errorf("verbs: a region of %d bytes; want at least 1: %w", size, syscall.EINVAL)
	}
	mem, err := mapAnonymous(size)
	if err != nil {
		return nil, err
	}
	if len(nodes) > 0 {
		if err := bindMemory(mem, nodes); err != nil {
			_ = unmap(mem)
			return nil, fmt.Errorf("verbs: memory on the NUMA nodes %v, which must exist and be allowed (a container needs CAP_SYS_NICE): %w", nodes, err)
		}
	}
	return pd.adopt(mem, access)
}

// MapFile maps size bytes of a file from offset on, and registers them. The
// offset is a multiple of the page size. The mapping is shared, and is writable
// only with [AccessLocalWrite]. The file may be closed afterwards.
//
// Linux 6.5 and later let a device write only to files in memory, as on tmpfs
// and hugetlbfs.
func (pd *ProtectionDomain) MapFile(f *os.File, offset int64, size int, access Access) (*MemoryRegion, error) {
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	switch page := int64(os.Getpagesize()); {
	case offset < 0 || offset%page != 0:
		return nil, fmt.Errorf("verbs: offset %d in %s; want a multiple of %d: %w", offset, f.Name(), page, syscall.EINVAL)
	case size < 1 || info.Mode().IsRegular() && int64(size) > info.Size()-offset:
		return nil, fmt.Errorf("verbs: %d bytes at %d in %s; want a range within its %d bytes: %w", size, offset, f.Name(), info.Size(), syscall.EINVAL)
	}
	writable := access&AccessLocalWrite != 0
	mem, err := mapFile(f, offset, size, writable)
	if err != nil {
		return nil, fmt.Errorf("verbs: mapping %s, which must be open for reading, and with AccessLocalWrite for writing too: %w", f.Name(), err)
	}
	mr, err := pd.adopt(mem, access)
	if writable && errors.Is(err, syscall.EFAULT) {
		err = fmt.Errorf("verbs: a device cannot write to %s; put it on tmpfs or hugetlbfs: %w", f.Name(), err)
	}
	return mr, err
}

// adopt registers a mapping and takes it over, even when it fails.
func (pd *ProtectionDomain) adopt(mem []byte, access Access) (*MemoryRegion, error) {
	mr, err := pd.register(mem, access, unmap)
	if err == nil {
		return mr, nil
	}
	_ = unmap(mem)
	if errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.EPERM) {
		err = fmt.Errorf("verbs: pinning %d bytes; raise the limit on locked memory (ulimit -l): %w", len(mem), err)
	}
	return nil, err
}
