# pydl4j's one fat jar of Deeplearning4j, for the chosen backend and blocks.
cache: ../../cache

params:
  dl4j_version: {default: 1.0.0-SNAPSHOT}
  backend: {default: cpu, choices: [cpu, gpu]}
  core: {type: bool, default: yes, help: Include deeplearning4j-core}
  datavec: {type: bool, default: yes, help: Include DataVec}
  spark: {type: bool, default: yes, help: Include the Spark parameter server}
  spark_version: {default: 2, choices: [1, 2]}
  scala_version: {default: 2.11, choices: [2.10, 2.11]}
  container: {type: bool, default: "${{ container_engine() is not none }}", help: "Run Maven in a container. By default, if an engine works"}
  maven_image: {default: "maven:3.3.9-jdk-8"}
  maven_flags: {default: [], help: More arguments for Maven}
  plugins: {default: [shade=3.0.0, compiler=3.1, jar=3.0.2, resources=2.6, surefire=2.12.4], help: Maven's plugins and their versions}

checks:
  - require: ${{ not (spark_version == '2' and scala_version == '2.10') }}
    message: Spark 2 does not work with Scala 2.10; set scala_version=2.11 or spark_version=1

vars:
  nd4j: ${{ 'nd4j-native' if backend == 'cpu' else 'nd4j-cuda-9.2' }}
  release: ${{ dl4j_version | replace('-SNAPSHOT', '') }}
  spark_artifact_version: ${{ release }}_spark_${{ spark_version }}${{ '-SNAPSHOT' if release != dl4j_version }}

nodes:
  pom:
    template: pom.xml.in

  jar:
    source: pom
    container: ${{ maven_image if container }}
    network: true
    caches: ~/.m2
    # A jar with more blocks serves too, if the versions and the backend are the same.
    accept_more: [core, datavec, spark]
    run: |
      mvn --batch-mode -Duser.home="$HOME" -Dmaven.repo.local="$HOME/.m2/repository" ${{ maven_flags }} package
      cp target/pydl4j-*-bin.jar "$out"
