#!/usr/bin/env bash
# Turns the kernel package and the init script in the current folder into
# image/vmlinuz and image/initrd.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

# Loaded at boot, so that no test pays for it. Soft-RoCE asks for crc32 by name
# at run time, which no dependency list shows.
early=(virtio_pci virtio_net virtio_console 9pnet_virtio 9p overlay
	crc32_generic crc32c_generic rdma_rxe rdma_ucm inet_diag tcp_diag unix_diag mptcp_diag)
# Loaded by the kernel on first use. The last line is IPsec's AES-GCM.
late=(dummy veth siw sch_netem sch_ingress sch_prio sch_tbf cls_u32 cls_matchall act_gact
	nf_tables nft_chain_nat nft_nat nft_masq nft_redir nft_ct nft_reject_inet
	smc wireguard vrf vxlan ipip xfrm_user xfrm_interface esp4 esp6
	seqiv gcm ctr ghash_generic aes_generic drbg jitterentropy_rng sha512_generic)

dpkg-deb --extract ./*.deb kernel
[[ -d kernel/lib/modules ]] || ln -s usr/lib kernel/lib
version=$(ls kernel/lib/modules)
depmod -b kernel "$version"

# Prints the files of the named modules and their dependencies, in load order.
# Kernels differ in what they build in or leave out, so unknown names pass.
resolve() {
	local module
	for module; do
		modprobe -C /dev/null -d kernel -S "$version" --show-depends "$module" 2>/dev/null || true
	done | awk '$1 == "insmod" && !seen[$2]++ { print $2 }'
}

if [[ -z $(resolve rdma_rxe) ]]; then
	echo "Linux $version has no Soft-RoCE module" >&2
	exit 1
fi

modules=root/lib/modules/$version
mkdir -p image root/{bin,host,scratch,new} "$modules"
for file in $(resolve "${early[@]}" "${late[@]}"); do
	xzcat --force "$file" >"$modules/$(basename "$file" .xz)"
done
cp "kernel/lib/modules/$version"/modules.{builtin*,order} "$modules"
depmod -b root "$version"
resolve "${early[@]}" | sed 's|.*/||; s|\.xz$||' >root/early
install -m 755 /bin/busybox root/bin
install -m 755 init root

cp "$(find kernel/ -name 'vmlinuz*' -type f -print -quit)" image/vmlinuz
(cd root && find . | cpio --create --format=newc --owner=0:0 --quiet) >image/initrd
