# Build it in a folder that has the static program from a release archive.
FROM scratch
COPY beamsight /beamsight
ENTRYPOINT ["/beamsight"]
